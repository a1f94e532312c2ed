"""The state dicts that the checkpoint benchmark moves."""

import math
import zlib
from collections.abc import Iterator, Mapping

import torch

from benchmarks.harness import buffers

State = dict[str, torch.Tensor]

_SMALL_SHAPE = (64, 64)


def transformer(size: int) -> State:
    """A bf16 decoder of about `size` bytes: an embedding, then layers until the size is reached."""
    width = max(64, min(2048, round(math.sqrt(size / 1024) / 64) * 64))
    shapes: dict[str, tuple[int, ...]] = {}
    total = 0
    for name, shape in _decoder(width):
        if total >= size:
            break
        shapes[name] = shape
        total += 2 * math.prod(shape)
    return _filled(shapes)


def small_tensors(count: int) -> State:
    return _filled({f"experts.{index}.weight": _SMALL_SHAPE for index in range(count)})


def nbytes(state: Mapping[str, torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def as_bytes(tensor: torch.Tensor) -> buffers.Bytes:
    return tensor.view(-1).view(torch.uint8).numpy()


def touch(state: Mapping[str, torch.Tensor]) -> None:
    """Read a byte of every page, so that a loader that only maps the file pays for it too."""
    for tensor in state.values():
        data = as_bytes(tensor)
        data[:: buffers.PAGE].max(initial=data[-1])


def same(left: Mapping[str, torch.Tensor], right: Mapping[str, torch.Tensor]) -> bool:
    return left.keys() == right.keys() and all(
        (tensor.dtype, tensor.shape) == (right[name].dtype, right[name].shape)
        and buffers.same(as_bytes(tensor), as_bytes(right[name]))
        for name, tensor in left.items()
    )


def fingerprint(state: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """For comparing where there is no room for a second copy."""
    return {name: zlib.crc32(as_bytes(tensor).data) for name, tensor in state.items()}


def _decoder(width: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "embedding.weight", (32 * width, width)
    for layer in range(10_000):
        for name, rows, columns in (("qkv", 3, 1), ("out", 1, 1), ("up", 4, 1), ("down", 1, 4)):
            yield f"layers.{layer}.{name}.weight", (rows * width, columns * width)
            yield f"layers.{layer}.{name}.bias", (rows * width,)
        for norm in ("norm1", "norm2"):
            yield f"layers.{layer}.{norm}.weight", (width,)


def _filled(shapes: Mapping[str, tuple[int, ...]]) -> State:
    """Ordinary torch tensors of noise, in which no two pages are alike."""
    noise = buffers.huge_buffer(4 * buffers.MIB)
    buffers.fill(noise)
    state = {}
    for number, (name, shape) in enumerate(shapes.items()):
        state[name] = torch.empty(shape, dtype=torch.bfloat16)
        data = as_bytes(state[name])
        for start in range(0, data.size, noise.size):
            part = data[start : start + noise.size]
            part[:] = noise[: part.size]
        first_words = data.view("uint64")[:: buffers.PAGE // 8]
        first_words[:] = range(number << 32, (number << 32) + first_words.size)
    return state
