"""Usage: simulated.py build FOLDER | run MODULE [ARGUMENT...]

Builds the simulated driver, or runs a module with torch's CUDA tensors on it.
"""

import runpy
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "tests/python/support")]

import fake_gpu  # noqa: E402

if __name__ == "__main__":
    _, verb, *sys.argv = sys.argv
    if verb == "build":
        shutil.copytree(fake_gpu.libraries(), sys.argv[0])
    else:
        gpu = fake_gpu.FakeGpu()  # Before torch brings in the real cuFile.
        import fake_torch

        fake_torch.install(gpu)
        runpy.run_module(sys.argv[0], run_name="__main__")
