"""Having the parts that an operator needs in memory, with the next ones on their way."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..._compat.operators import is_in_backward
from ..._disk.view import bytes_of
from .buffers import Buffers
from .copies import Copies, overlap
from .gpu import Gpu
from .handover import Handover
from .limits import as_limit, buffer_sizes
from .order import Order, Step
from .resident import Resident
from .transfer import new_bytes, read_tensors
from .weights import Part, Use, Weight

_Result = TypeVar("_Result")

_LARGEST_PINNED = 64 << 10
# Pieces may round differently, so a smaller weight is cut only if it is over the limit.
_LARGEST_PIECE = 32 << 20
_ROUND_ROWS = 64


class Supply:
    """One caller at a time. A call that ends early leaves the next one to tidy up."""

    def __init__(
        self, weights: Sequence[Weight], limit: int, taken: int, device: torch.device
    ) -> None:
        """`weights` are in the module's order. `taken` bytes of the limit are in other tensors."""
        self.limit, self._taken, self._weights = limit, taken, weights
        self._usual_size, routed_size = buffer_sizes(weights, limit)
        whole_bytes = sum(each.source.nbytes for each in weights if each.use is Use.WHOLE)
        self._gpu = Gpu(device, max(whole_bytes - limit // 2, 0)) if device.type == "cuda" else None
        weak = weakref.proxy(self)  # A cycle would keep the memory after the model has gone.
        self._ahead = Buffers(
            self._usual_size, device, self._gpu, partial(Supply._note_waste, weak)
        )
        self._routed = Buffers(routed_size, device, self._gpu, lambda part: None)
        self._wasted_bytes = self.other_bytes_read = 0
        self._pieces: dict[Weight, list[Part]] = {}
        self._handovers: dict[Weight, Handover] = {}  # From the last job that each was lent to.
        self._is_tidy = True

        small = self._small_weights()
        dense = [each for each in weights if each.use is Use.WHOLE and each not in small]
        self._order = Order(dense, partial(Supply.pieces_of, weak))
        self._resident = Resident(self._spare(), whole_bytes, partial(new_bytes, device=device))
        self._tiers = [self._resident, self._gpu.host] if self._gpu else [self._resident]
        values = read_tensors([each.source for each in small], device)
        for weight, tensor in zip(small, values, strict=True):
            self._resident.pin(weight.whole, bytes_of(tensor))
            self.other_bytes_read += weight.source.nbytes

    def _small_weights(self) -> dict[Weight, None]:
        """Biases and norms, each of which would hold up a pass for a read of its own."""
        small: dict[Weight, None] = {}
        room = min(self.limit // 8, self._spare())
        for weight in sorted(self._weights, key=lambda each: each.source.nbytes):
            room -= weight.source.nbytes
            if room < 0 or weight.source.nbytes > min(_LARGEST_PINNED, self.limit // 64):
                break
            small[weight] = None
        return small

    def _spare(self) -> int:
        return max(self.limit - self._taken - self._ahead.size - self._routed.size, 0)

    def statistics(self) -> dict[str, int]:
        return {
            "bytes_read": self._ahead.bytes_read + self._routed.bytes_read + self.other_bytes_read,
            "resident_bytes": self._resident.nbytes,
            "host_bytes": self._gpu.host.nbytes if self._gpu else 0,
            "window_bytes": self._ahead.size + self._routed.size,
            "memory_limit": self.limit,
        }

    def is_resident(self, part: Part) -> bool:
        return part in self._resident.values

    def part_for(self, weight: Weight, start: int, stop: int) -> Part:
        """The one to use for these rows."""
        whole = weight.whole
        if stop - start == weight.rows or self.is_resident(whole):
            return whole
        if weight.use is Use.WHOLE and whole.transfer.size <= self._usual_size // 2:
            return whole
        return weight.part(start, stop)

    def rows_in_piece(self, part: Part, needed: Callable[[], Iterable[Part]] = tuple) -> int:
        """For an operator that can work in pieces. All of them, if it had better not.

        `needed` gives the operator's parts, such as a bias, which must fit beside it.
        """
        rows, size = part.stop - part.start, part.transfer.size
        fits = (
            size <= self.limit // 2
            or self.room_for([*dict.fromkeys(needed())] or [part]) <= self.limit
        )
        if fits and size <= max(self._usual_size // 2, _LARGEST_PIECE):
            return rows
        step = max(min(self._usual_size // 4, _LARGEST_PIECE) * rows // size, 1)
        step -= step % _ROUND_ROWS if step > _ROUND_ROWS else 0
        # A piece of a tensor that is stored transposed may take as much reading as all of it.
        first = part.weight.part(part.start, part.start + step)
        return step if first.transfer.size <= size // 2 else rows

    def pieces_of(self, weight: Weight) -> list[Part]:
        """In which a matrix product would use it."""
        if weight not in self._pieces:
            rows = weight.rows
            step = self.rows_in_piece(weight.whole) if len(weight.source.shape) == 2 else rows
            starts = range(0, rows, step)
            self._pieces[weight] = [weight.part(at, min(at + step, rows)) for at in starts]
        return self._pieces[weight]

    def room_for(self, parts: Sequence[Part]) -> int:
        """The memory that they need at once, wherever the first begins."""
        transfers = [part.transfer for part in parts]
        return sum(each.size for each in transfers) + sum(e.alignment for e in transfers[1:])

    def refusal(self, parts: Sequence[Part], action: str) -> MemoryError:
        needed = self.room_for(parts)
        # So that the next attempt is not refused a few layers on.
        uncut = [w for w in self._weights if w.use is Use.WHOLE and len(w.source.shape) > 2]
        enough = max([needed, *(each.whole.transfer.size for each in uncut)])
        name = max(parts, key=lambda part: part.nbytes).weight.name
        others = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
        return LimitError(
            f"{action} needs {name!r}{others} in memory at once, which is {needed:,} bytes, and "
            f"memory_limit is {self.limit:,}; memory_limit='{as_limit(enough * 17 // 16)}' would do"
        )

    def use(self, parts: Sequence[Part], function: Callable[[list[Tensor]], _Result]) -> _Result:
        """Call it with the bytes of each part, which it must not keep. They fit in the limit."""
        return self._tidily(partial(self._use, parts, function))

    def use_each(self, parts: Sequence[Part], function: Callable[[int, Tensor], object]) -> None:
        """Routed parts, one at a time, with as many of the others on their way as have room."""
        self._tidily(partial(self._use_each, parts, function))

    def _tidily(self, action: Callable[[], _Result]) -> _Result:
        if self._gpu:
            self._gpu.follow_last_user()
        if not self._is_tidy:
            self._tidy()
        self._is_tidy = False
        result = action()
        self._is_tidy = True
        return result

    def _tidy(self) -> None:
        self._empty_buffers()
        self._resident.set_budget(self._spare())

    def forget(self, weight: Weight) -> None:
        """Let go of all its bytes."""
        self._tidily(partial(self._forget, weight))

    def copies_of(self, weight: Weight) -> Copies:
        if self._gpu:
            self._gpu.follow_last_user()  # Its stream may still be filling them.
        tiers, parts = [tier.values for tier in self._tiers], weight.parts.values()
        return Copies((part, tier[part]) for tier in tiers for part in parts if part in tier)

    def lend(self, weight: Weight) -> tuple[Copies, Handover]:
        """For another thread to change. What the buffers hold would go stale, so it is dropped."""
        self._tidily(self._empty_buffers)
        handover = Handover()
        if not self._gpu:  # There the job's stream would have to follow the pass's.
            self._handovers[weight] = handover
        return self.copies_of(weight), handover

    def _empty_buffers(self) -> None:
        self._ahead.clear()
        self._routed.clear()
        self._order.start_again()
        if self._gpu:
            self._gpu.wait_for_kernels()

    def update(self, weight: Weight, offset: int, values: Tensor) -> None:
        """Change its bytes wherever they are in memory, so that they need not be read again."""
        self._tidily(partial(self._update, weight, offset, values))

    def _update(self, weight: Weight, offset: int, values: Tensor) -> None:
        if self._gpu:
            self._gpu.finish()
        for buffers in (self._ahead, self._routed):
            for part, lease in buffers.leases.items():
                if part.weight is weight and (found := overlap(part, offset, len(values))):
                    lease.window.drain()
                    lease.values[found[0]].copy_(values[found[1]])
        self.copies_of(weight).write(offset, values)

    def _forget(self, weight: Weight) -> None:
        self._handovers.pop(weight, None)
        for part in weight.parts.values():
            for tier in self._tiers:
                tier.drop(part)
            self._routed.drop(part)
            if part in self._ahead.leases:
                self._ahead.drop(part)
                self._expect_nothing()

    def _use(self, parts: Sequence[Part], function: Callable[[list[Tensor]], _Result]) -> _Result:
        for part in parts:
            part.transfer.refuse_if_damaged()
        resident, is_backward = self._resident, is_in_backward()
        counted = [part for part in parts if part.is_tracked and part not in resident.pinned]
        for part in counted:
            for tier in () if is_backward else self._tiers:
                tier.count_use(part)
            if not part.is_routed and not self._order.note(Step(part, is_backward)):
                self._ahead.want_none()
        buffers = self._routed if any(part.is_routed for part in parts) else self._ahead
        missing = self._claim(buffers, parts)
        if counted:
            self._order.extend(self._prepare)
        result = function(
            [buffers.wait_for(p) if p in missing else resident.values[p] for p in parts]
        )
        for part in missing:
            self._release(buffers, part)
        if missing:
            self._order.extend(self._prepare)
        return result

    def _use_each(self, parts: Sequence[Part], function: Callable[[int, Tensor], object]) -> None:
        started = 0
        for at, part in enumerate(parts):
            self._claim(self._routed, [part])
            started = max(started, at + 1)
            while started < len(parts) and (
                self.is_resident(parts[started]) or self._routed.want(parts[started])
            ):
                started += 1
            self._use([part], lambda values: function(at, values[0]))  # noqa: B023

    def _claim(self, buffers: Buffers, parts: Sequence[Part]) -> list[Part]:
        """Start reading those that are not resident, whatever has to give way."""
        missing = [part for part in parts if not self.is_resident(part)]
        arrived = [part for part in missing if part in buffers.leases]
        if all(map(buffers.want, [*arrived, *missing])):
            return missing
        buffers.want_none()
        if buffers is self._ahead:
            self._order.start_again()
        arrived = [part for part in missing if part in buffers.leases]
        if all(map(buffers.want, [*arrived, *missing])):
            return missing
        buffers.clear()
        if self.room_for(missing) > buffers.size:
            self._grow(buffers, self.room_for(parts))
        return self._claim(buffers, parts)

    def _grow(self, buffers: Buffers, size: int) -> None:
        other = self._routed if buffers is self._ahead else self._ahead
        if size + other.size > self.limit:
            other.resize(max(self.limit - size, 0))
        buffers.resize(size)
        self._expect_nothing()
        self._resident.set_budget(self._spare())

    def _release(self, buffers: Buffers, part: Part) -> None:
        lease = buffers.leases[part]
        lease.is_wanted = False
        if not part.is_tracked:
            return
        if self._resident.offer(part, lease.values):
            buffers.drop(part)
            if self._gpu:
                self._gpu.host.drop(part)
        elif self._gpu and part not in self._gpu.host.values:
            self._gpu.host.offer(part, lease.values)

    def _prepare(self, part: Part) -> bool:
        if part in self._resident.values:
            return True
        lease = self._ahead.leases.get(part)
        if (lease and lease.is_wanted) or self._order.is_doubtful(part):
            return False
        if part.weight.unfinished_stage():
            handover = self._handovers.get(part.weight)
            return handover is not None and self._ahead.want(part, handover)
        part.weight.refresh()
        return self._ahead.want(part)

    def _expect_nothing(self) -> None:
        self._order.start_again()
        self._ahead.want_none()

    def _note_waste(self, part: Part) -> None:
        self._order.doubt(part)
        self._wasted_bytes += part.nbytes
        self._order.may_guess = self._wasted_bytes <= self._usual_size


class LimitError(MemoryError, ValueError, RuntimeError):
    """The limit is an argument that is too small, found out while the model runs."""
