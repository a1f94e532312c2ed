"""tensorferry inspect. It prints what the program itself prints for safetensors."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from math import prod

from .._convert.sources import read_contents
from .._formats.contents import Contents, StoredTensor
from .._formats.safetensors.dtypes import BITS
from .output import FAILURES, OK, complain_of, count_of, one_line, text_of_size

_WIDEST_SHAPE = 32


def run(path: str, as_json: bool) -> int:
    try:
        with ExitStack() as files:
            contents = read_contents(path, files)
    except FAILURES as error:
        return complain_of(error, path)
    if as_json:
        # DEL is the one character that a terminal acts on and json.dumps leaves.
        print(json.dumps(_describe(path, contents), indent=2).replace("\x7f", "\\u007f"))
    else:
        for line in _table(contents):
            print(one_line(line))
    return OK


def _total(tensors: Collection[StoredTensor]) -> dict[str, int]:
    return {
        "tensors": len(tensors),
        "elements": sum(prod(tensor.shape) for tensor in tensors),
        "bytes": sum(tensor.size for tensor in tensors),
    }


def _totals_by_dtype(contents: Contents) -> dict[str, dict[str, int]]:
    groups: dict[str, list[StoredTensor]] = {}
    for tensor in contents.tensors.values():
        groups.setdefault(tensor.dtype, []).append(tensor)
    return {dtype: _total(groups[dtype]) for dtype in reversed(BITS) if dtype in groups}


def _count_checksummed(contents: Contents) -> int:
    return sum(tensor.has_checksum for tensor in contents.tensors.values())


def _describe(path: str, contents: Contents) -> dict[str, object]:
    return {
        "path": path.encode(errors="surrogateescape").decode(errors="replace"),
        "format": contents.format,
        "files": len(contents.paths),
        "tensors": [
            {"name": name, "dtype": each.dtype, "shape": list(each.shape), "bytes": each.size}
            for name, each in contents.tensors.items()
        ],
        "totals": _total(contents.tensors.values()),
        "dtypes": _totals_by_dtype(contents),
        "metadata": contents.metadata,
        "checksums": 0 < _count_checksummed(contents) == len(contents.tensors),
        "absent_tensors": len(contents.absent),
        "unsupported": contents.unsupported,
    }


def _table(contents: Contents) -> Iterator[str]:
    shapes = [str(list(tensor.shape)) for tensor in contents.tensors.values()]
    width = max(len(shape) for shape in ("shape", *shapes) if len(shape) <= _WIDEST_SHAPE)
    yield f"{'dtype':11}  {'shape':{width}}  {'size':>10}  name"
    for (name, tensor), shape in zip(contents.tensors.items(), shapes, strict=True):
        yield f"{tensor.dtype:11}  {shape:{width}}  {text_of_size(tensor.size):>10}  {name}"

    yield ""
    yield f"{'dtype':11}  {'tensors':>9}  {'elements':>17}  {'size':>10}"
    totals = _totals_by_dtype(contents) | {"total": _total(contents.tensors.values())}
    for label, total in totals.items():
        size = text_of_size(total["bytes"])
        yield f"{label:11}  {total['tensors']:9,}  {total['elements']:17,}  {size:>10}"

    yield ""
    yield f"Format: {contents.format}, {count_of(len(contents.paths), 'file')}"
    if contents.absent:
        yield f"In the index, but in no shard: {count_of(len(contents.absent), 'tensor')}"
    checksummed = _count_checksummed(contents)
    if checksummed in (0, len(contents.tensors)):
        yield f"Checksums: {'yes' if checksummed else 'no'}"
    else:
        yield f"Checksums: for {count_of(checksummed, 'tensor')}"
    yield f"Metadata:{'' if contents.metadata else ' none'}"
    yield from (f"  {name}: {text}" for name, text in (contents.metadata or {}).items())
    if contents.unsupported:
        yield "What safetensors can't hold:"
        yield from (f"  {name}: {what}" for name, what in contents.unsupported.items())
