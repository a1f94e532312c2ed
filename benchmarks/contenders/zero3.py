"""DeepSpeed's ZeRO-3 as a contender: its own Adam, with the state on NVMe through DeepNVMe."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import deepnvme
from benchmarks.harness.buffers import MIB


class _Model(torch.nn.Module):
    """Ones, with a loss whose gradients are the given tensors."""

    def __init__(self, gradients: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(_Layer(gradient) for gradient in gradients)

    def forward(self) -> torch.Tensor:
        return torch.stack([layer() for layer in self.layers]).sum()


class _Layer(torch.nn.Module):
    def __init__(self, gradient: torch.Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones_like(gradient))
        self.gradient = gradient

    def forward(self) -> torch.Tensor:
        return torch.dot(self.weight, self.gradient)


def join_group_of_one(directory: Path) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    meeting = (directory / "rendezvous").as_uri()
    torch.distributed.init_process_group("gloo", meeting, rank=0, world_size=1)


class Zero3:
    """The first use on a machine compiles its ops, which takes minutes."""

    def __init__(self, gradients: Sequence[torch.Tensor], directory: Path) -> None:
        deepnvme.prepare_environment()
        os.environ["TENSORFERRY_DEEPSPEED"] = "0"
        join_group_of_one(directory)
        # Four buffers each for the group being read, updated and written, and four to spare.
        offload = {"device": "nvme", "nvme_path": str(directory), "buffer_count": 16}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 1e-2}},
            "aio": {"block_size": 4 * MIB, "queue_depth": 16, "overlap_events": True},
            "zero_optimization": {
                "stage": 3,
                # The default would hold all the state in memory at once.
                "sub_group_size": 16 * MIB,
                "reduce_bucket_size": 16 * MIB,
                "offload_optimizer": offload | {"pipeline_read": True, "pipeline_write": True},
            },
        }
        self._model = _Model(gradients)
        with contextlib.redirect_stdout(sys.stderr):
            import deepspeed

            self._engine: Any = deepspeed.initialize(
                model=self._model, model_parameters=self._model.parameters(), config=config
            )[0]

    def backward(self) -> None:
        """Not timed, although DeepSpeed writes the gradients to disk here."""
        self._engine.backward(self._engine())

    def step(self) -> None:
        self._engine.step()

    def parameters(self) -> list[torch.Tensor]:
        """With one rank, each partition is the whole tensor."""
        params: list[Any] = list(self._model.parameters())
        return [param.ds_tensor for param in params]
