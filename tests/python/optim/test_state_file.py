"""The file that save_state() writes."""

from pathlib import Path

import pytest
from support import require

torch = require("torch")
safetensors = require("safetensors.torch")

import tensorferry as ferry  # noqa: E402
from tensorferry.optim import AdamW, offload  # noqa: E402

# Written by trained(), offloaded, in format 1. Every later release has to read it.
SAVED = Path(__file__).parents[1] / "data" / "adamw_state_v1.safetensors"


def fresh(kind=torch.optim.AdamW, **options):
    return kind([torch.ones(3, 2, requires_grad=True)], **options)


def trained():
    optimizer = fresh(lr=0.25, betas=(0.5, 0.75))
    optimizer.param_groups[0] |= {"note": ['"}', float("inf"), None], "kind": torch.float16}
    optimizer.param_groups[0]["params"][0].grad = torch.arange(6.0).view(3, 2)
    optimizer.step()
    return optimizer


def assert_trained(optimizer):
    found, expected = optimizer.state_dict(), trained().state_dict()
    torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0)
    for key in ("lr", "betas", "note", "kind"):
        assert found["param_groups"][0][key] == expected["param_groups"][0][key]


def test_both_optimizers_read_the_first_format_and_each_other(tmp_path, path):
    ours, wrapped = fresh(AdamW, swap_dir=tmp_path), offload(fresh(), tmp_path)
    ours.load_state(SAVED)
    assert_trained(ours)
    ours.save_state(path)
    wrapped.load_state(path)
    assert_trained(wrapped)


def test_other_tools_read_it(tmp_path, path):
    offload(trained(), tmp_path).save_state(path)
    ferry.verify(path)
    expected = {f"state.0.{key}": t for key, t in trained().state_dict()["state"][0].items()}
    torch.testing.assert_close(safetensors.load_file(path), expected, rtol=0, atol=0)


def test_bad_files_and_failed_saves_cost_nothing(tmp_path, path):
    optimizer, good = offload(trained(), tmp_path), SAVED.read_bytes()

    def with_entry(text):
        return safetensors.save({}, {"tensorferry.optimizer": text})

    for contents, words in [
        (good[:-1] + bytes([good[-1] ^ 1]), "checksum"),
        (good[:-1], "truncated"),
        (safetensors.save({"weight": torch.ones(1)}), "not written by save_state"),
        (with_entry('{"version": 3}'), "format 3"),
        (with_entry('{"version": 1, "of": "", "root": {"tensor": "absent"}}'), "damaged"),
        (with_entry("[" * 100_000), "damaged"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ferry.FormatError, match=words):
            optimizer.load_state(path)
        assert_trained(optimizer)

    path.write_bytes(good)
    optimizer.param_groups[0]["hook"] = object()
    with pytest.raises(TypeError, match=r"\['param_groups'\]\[0\]\['hook'\]"):
        optimizer.save_state(path)
    assert path.read_bytes() == good
