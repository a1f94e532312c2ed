"""Loading a checkpoint of torch's AdamW into the state of ours, which has master weights too."""

from typing import Any

import torch

from .._disk import masters


class WithOptionalMasters(dict[str, Any]):
    """A checkpoint's entries. It answers for the masters beside 16-bit moments, and lists none."""

    def _moment_beside(self, name: object) -> Any:
        owner, _, key = str(name).rpartition(".")
        if key != masters.KEY or self.get(f"{owner}.exp_avg_sq") is None:
            return None
        moment = self.get(f"{owner}.exp_avg")
        dtype = getattr(getattr(moment, "properties", None), "dtype", None)
        return moment if dtype in (torch.bfloat16, torch.float16) else None

    def is_left_out(self, name: object) -> bool:
        return self.get(str(name)) is None and self._moment_beside(name) is not None

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self.is_left_out(name)

    def __missing__(self, name: str) -> Any:
        if not self.is_left_out(name):
            raise KeyError(name)
        return self._moment_beside(name)
