"""DeepSpeed's ZeRO-Infinity as a contender: parameters and optimizer state both on NVMe."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import deepnvme, zero3
from benchmarks.harness.buffers import MIB


class ZeroInfinity:
    """The first use on a machine compiles its ops, which takes minutes."""

    def __init__(self, model: Any, directory: Path, *, lr: float, max_norm: float) -> None:
        deepnvme.prepare_environment()
        os.environ["TENSORFERRY_DEEPSPEED"] = "0"
        zero3.join_group_of_one(directory)
        largest = max(param.numel() for param in model.parameters())
        swap = {"device": "nvme", "nvme_path": str(directory)}
        # Four buffers each for the group being read, updated and written.
        pipelined = {"buffer_count": 12, "pipeline_read": True, "pipeline_write": True}
        buffers = {"max_in_cpu": 0, "buffer_size": largest + 4096, "buffer_count": 8}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": model.dtype == torch.bfloat16},
            "gradient_clipping": max_norm,
            "optimizer": {"type": "AdamW", "params": {"lr": lr, "weight_decay": 1e-2}},
            # No aio setting was clearly faster. Tensors smaller than a block stay in memory.
            "aio": {"block_size": MIB, "queue_depth": 32, "overlap_events": True},
            "zero_optimization": {
                "stage": 3,
                # The defaults would hold all of a model of this size in memory.
                "sub_group_size": 4 * MIB,
                "reduce_bucket_size": 16 * MIB,
                "stage3_max_reuse_distance": 0,
                "stage3_prefetch_bucket_size": 0,  # Its prefetcher gains nothing here.
                "reduce_scatter": False,  # On one rank that only copies the gradients.
                "offload_optimizer": swap | pipelined,
                "offload_param": swap | buffers,
            },
        }
        with contextlib.redirect_stdout(sys.stderr):
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # One rank needs none.
            self._engine: Any = deepspeed.initialize(
                model=model, model_parameters=model.parameters(), config=config
            )[0]

    def step(self, tokens: torch.Tensor) -> float:
        """A whole step. Gives its loss."""
        loss = self._engine(tokens, labels=tokens).loss
        self._engine.backward(loss)
        self._engine.step()
        return float(loss.detach())
