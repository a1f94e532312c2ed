"""How much memory a streamed model has, and how it is divided."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from ..._disk.store import parse_memory_limit
from .weights import Use, Weight

# The rest is for activations, the KV cache and the program.
_AUTO_SHARE = 0.7
_ENOUGH_AHEAD = 128 << 20
# The limit, the usage, and the entries of memory.stat that can be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def resolve_limit(limit: int | str, device: torch.device) -> int:
    if limit != "auto":
        return parse_memory_limit(limit)
    if device.type == "cuda":
        return parse_memory_limit(int(torch.cuda.mem_get_info(device)[0] * _AUTO_SHARE))
    return parse_memory_limit(spare_host_memory())


def spare_host_memory(root: Path = Path("/")) -> int:
    """This process's share of what is available, which a launcher's other ranks want too."""
    available = _numbers_in(root / "proc/meminfo")["MemAvailable:"] << 10
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return int(min([available, *_room_in_cgroups(root)]) * _AUTO_SHARE / ranks)


def _numbers_in(path: Path) -> dict[str, int]:
    return {line[0]: int(line[1]) for line in map(str.split, path.read_text().splitlines())}


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Of this one and its ancestors. A container may see only the top of its own."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        for kind in _CGROUP_FILES.keys() & controllers.split(","):
            limit, usage, reclaimable = _CGROUP_FILES[kind]
            path = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / kind / each for each in (path, *path.parents)):
                with suppress(OSError, ValueError):  # No such group, or "max".
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    stat = _numbers_in(folder / "memory.stat")
                    yield room + sum(stat.get(name, 0) for name in reclaimable)


def buffer_sizes(weights: Sequence[Weight], limit: int) -> tuple[int, int]:
    """For reading ahead, and for routed experts. Together they leave most of the limit free."""
    sizes = Counter(each.whole.transfer.size for each in weights if each.use is Use.WHOLE)
    # One that stands out, as an output layer does, is worked in pieces.
    usual = max((size for size, count in sizes.items() if count > 1), default=0)
    experts = [each.part(0, 1).transfer.size for each in weights if each.use is Use.ROUTED]
    routed = min(max(4 * max(experts), _ENOUGH_AHEAD // 2), limit // 5) if experts else 0
    return min(max(4 * usual, _ENOUGH_AHEAD), limit * 2 // 5 - routed), routed


def as_limit(nbytes: int) -> str:
    """Rounded up, as memory_limit is written."""
    unit, suffix = (1 << 20, "M") if nbytes > 8 << 20 else (1 << 10, "K")
    return f"{-(-nbytes // unit)}{suffix}"
