"""The C example loads what the stock library does."""

import subprocess
import zlib
from pathlib import Path

import pytest
import safetensors.torch
from safetensors_support import bits, flip_bit, random_tensor
from support import missing, require

from tensorferry.torch import save_file
from tensorferry.torch._safetensors.dtypes import DTYPES

ROOT = Path(__file__).parents[3]


def load_model(path):
    program = ROOT / "build/extras/examples/load_model"
    if not program.exists():
        missing("the examples, which `make extras` builds")
    return subprocess.run([program, path], capture_output=True, text=True)


def assert_loads(path, tensors):
    done = load_model(path)
    expected = [
        f"{zlib.crc32(bits(tensor).numpy()):08x} {name}" for name, tensor in tensors.items()
    ]
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, sorted(expected))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_loads_gpt2_in_under_60_lines():
    try:
        weights = Path(
            require("huggingface_hub").hf_hub_download("openai-community/gpt2", "model.safetensors")
        )
    except OSError as error:
        missing(f"GPT-2: {error}")
    assert_loads(weights.parent, safetensors.torch.load_file(weights))
    assert len((ROOT / "examples/load_model.c").read_text().splitlines()) < 60


def test_it_loads_our_shards_and_names_a_damaged_tensor(tmp_path):
    tensors = {code: random_tensor(dtype, 100, 50) for code, dtype in DTYPES.items()}
    save_file(tensors, tmp_path, max_shard_size="100K")
    assert_loads(tmp_path, tensors)
    flip_bit(min(tmp_path.glob("model-*.safetensors")), -1)
    done = load_model(tmp_path)
    assert done.returncode == 1 and "does not match its checksum" in done.stderr
