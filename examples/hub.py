"""Published files, or a quick refusal when there is no network."""

import threading
from pathlib import Path

import huggingface_hub

PATIENCE_S = 10


class UnavailableError(Exception):
    """A file is neither in the local cache nor within reach."""


def download(model: str, file: str) -> Path:
    path = huggingface_hub.try_to_load_from_cache(model, file)
    if not isinstance(path, str):
        _check_hub(model, file)
        try:
            path = huggingface_hub.hf_hub_download(model, file)
        except Exception as error:  # its HTTP client's errors have no stable base class
            raise UnavailableError(_first_line(error)) from error
    return Path(path)


def _check_hub(model: str, file: str) -> None:
    """Ask once, on our own clock: the hub's client retries, and its time-outs can be endless."""
    problems = [f"no answer in {PATIENCE_S} seconds"]

    def ask() -> None:
        try:
            url = huggingface_hub.hf_hub_url(model, file)
            huggingface_hub.get_hf_file_metadata(url, timeout=PATIENCE_S)
            problems.clear()
        except Exception as error:
            problems[0] = _first_line(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_S)
    if problems:
        raise UnavailableError(problems[0])


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
