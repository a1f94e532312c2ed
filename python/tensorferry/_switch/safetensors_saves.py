"""The routes of safetensors' save_file. Neither needs the other's library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._errors import SAFETENSOR_ERROR, also
from .routes import Declined, path_of


def save_tensors(original: Any, /, tensors: Any, filename: Any, metadata: Any = None) -> None:
    from ..torch import save_file

    _save(save_file, tensors, filename, metadata)


def save_arrays(original: Any, /, tensor_dict: Any, filename: Any, metadata: Any = None) -> None:
    from ..numpy import save_file

    _save(save_file, tensor_dict, filename, metadata)


def _save(save_file: Callable[..., None], values: Any, filename: Any, metadata: Any) -> None:
    try:
        save_file(values, path_of(filename), metadata)
    except OSError as error:
        raise also(error, SAFETENSOR_ERROR) from None
    except (TypeError, ValueError) as error:
        # The original either knows these values, or refuses them in its own way.
        raise Declined(error) from None
