"""torch's dtypes and shapes, as safetensors spells them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..._formats.safetensors.header import Entry, Spec, shown

_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # torch counts pairs along the last axis, and the file counts values.
}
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
