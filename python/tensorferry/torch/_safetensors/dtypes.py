"""torch's dtypes and shapes, as safetensors spells them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..._formats.kinds import shown
from ..._formats.safetensors.dtypes import NAMES
from ..._formats.safetensors.header import Entry, Spec

# torch counts F4 in pairs along the last axis, and the file counts values.
_NAMES = NAMES | {"F4": "float4_e2m1fn_x2"}
DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name) for code, name in _NAMES.items() if hasattr(torch, name)
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def spec_of(name: str, dtype: torch.dtype, shape: Sequence[int]) -> Spec:
    code = _CODES.get(dtype)
    if code is None:
        raise TypeError(
            f"tensor {name!r} is {dtype}, for which safetensors has no dtype; "
            "tensorferry.torch.save takes it"
        )
    if code != "F4":
        return name, code, shape
    if not shape:
        raise ValueError(f"tensor {name!r} is {dtype}, which needs at least one dimension")
    return name, code, (*shape[:-1], 2 * shape[-1])


def describe(entry: Entry, path: str) -> tuple[torch.dtype, Sequence[int]]:
    """The dtype and the shape of the entry's tensor."""
    dtype, shape = DTYPES.get(entry.dtype), entry.shape
    if dtype is None:
        problem = f"is {entry.dtype}, which torch {torch.__version__} lacks"
    elif entry.dtype != "F4":
        return dtype, shape
    elif shape[-1] % 2 == 0:
        return dtype, (*shape[:-1], shape[-1] // 2)
    else:
        problem = "is F4 with an odd last dimension, which torch can't hold"
    raise TypeError(f"{path}: tensor {shown(entry.name)} {problem}")
