"""Finding the checkpoint at a path, and handing it to its format."""

from __future__ import annotations

import errno
import os
from contextlib import ExitStack

from .._errors import FormatError
from .._formats.contents import Contents
from .._formats.dcp.contents import add_dcp
from .._formats.dcp.folder import is_part_of_checkpoint, refuse_part
from .._formats.kinds import Kind, identify_path, shown, wrong_kind
from .._formats.safetensors.contents import add_safetensors
from .._formats.safetensors.shards import INDEX_SUFFIX, find_model, is_index, read_index
from .._formats.zip.contents import SAVE_AGAIN, add_zip
from .._native import refuse_missing_shards

# In the order that transformers looks, and then under any other name.
_TORCH_NAMES = (
    ("/pytorch_model.bin",),
    (f"/pytorch_model.bin{INDEX_SUFFIX}",),
    (f".bin{INDEX_SUFFIX}",),
    (".pt", ".pth", ".ckpt", ".pt.tar", ".pth.tar", ".bin"),
)


def read_contents(path: str, files: ExitStack) -> Contents:
    """Its files stay open until `files` is closed."""
    if os.path.isdir(path):
        path = _choose_in(path)
    if os.path.isdir(path):
        contents = Contents("DCP")
        add_dcp(contents, path, files)
        return contents
    if is_index(path) and identify_path(path) not in (Kind.SAFETENSORS, Kind.ZIP):
        return _read_shards(path, files)
    refuse_part(path)
    return _read_file(path, files)


def _choose_in(folder: str) -> str:
    """The folder itself if it is a distributed checkpoint. Safetensors come first."""
    try:
        return find_model(folder)
    except FileNotFoundError:
        names = sorted(os.listdir(folder))
    if any(map(is_part_of_checkpoint, names)):
        return folder
    refuse_missing_shards(folder)
    for endings in _TORCH_NAMES:
        found = [name for name in names if f"/{name}".endswith(endings) and name[0] != "."]
        if len(found) > 1:
            raise FormatError(f"{folder}: it holds several checkpoints: name one of {shown(found)}")
        if found:
            return os.path.join(folder, found[0])
    raise FileNotFoundError(errno.ENOENT, "No checkpoint in folder", folder)


def _read_file(path: str, files: ExitStack) -> Contents:
    kind = identify_path(path)
    if kind is Kind.ZIP:
        contents = Contents("torch")
        add_zip(contents, path, files)
    elif kind is Kind.PICKLE:
        raise FormatError(
            f"{path}: it is a bare pickle, such as torch.save's legacy format; {SAVE_AGAIN}"
        )
    elif kind is Kind.SAFETENSORS or path.endswith(".safetensors"):
        contents = Contents("safetensors")
        add_safetensors(contents, path, files)
    else:
        raise wrong_kind(path, kind, "a safetensors file or a torch zip")
    return contents


def _read_shards(index: str, files: ExitStack) -> Contents:
    """As a load does: the index decides between copies, and what it leaves out is taken too."""
    shard_of = read_index(index)
    if not shard_of:
        raise FormatError(f"{index}: the shard index lists no tensors")
    shards = {path: _read_file(path, files) for path in sorted(set(shard_of.values()))}
    shard_of.refuse_if_replaced(index)
    whole = Contents(next(iter(shards.values())).format, list(shards), [index])
    for path, shard in shards.items():
        for name, tensor in shard.tensors.items():
            if shard_of.get(name, path) == path:
                whole.add_tensor(name, tensor)
        if whole.metadata is None and shard.metadata is not None:
            whole.metadata = {}
        for name, text in (shard.metadata or {}).items():
            whole.add_metadata(name, text)
        whole.unsupported |= shard.unsupported
    found = whole.tensors.keys() | whole.unsupported.keys() | (whole.metadata or {}).keys()
    whole.absent = [name for name in shard_of if name not in found]
    for name in whole.absent:
        if any(name in shard.tensors for shard in shards.values()):
            raise FormatError(f"{index}: tensor {shown(name)} is not in {shard_of[name]}")
    whole.lacks_bytes = sum(each.size for each in whole.tensors.values()) < shard_of.total_size
    return whole
