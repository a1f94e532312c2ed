"""Which addresses are in use."""

from bisect import bisect_left, bisect_right

from torch import Tensor

from .._io.strides import spanned_items


def address_range(tensor: Tensor) -> tuple[int, int]:
    """The address of a tensor's first byte, and the one after its last."""
    begin = tensor.data_ptr()
    if tensor.is_contiguous():
        return begin, begin + tensor.nbytes
    return begin, begin + spanned_items(tensor.shape, tensor.stride()) * tensor.itemsize


class Ranges:
    """A union of half-open ranges."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # Ascending: a begin, its end, the next begin...

    def overlaps(self, begin: int, end: int) -> bool:
        edges = self._edges
        after = bisect_right(edges, begin)
        return begin < end and after < len(edges) and (after % 2 == 1 or edges[after] < end)

    def add(self, begin: int, end: int) -> None:
        if begin < end:
            edges = self._edges
            low, high = bisect_left(edges, begin), bisect_right(edges, end)
            # An edge that falls within a range, or touches one, is absorbed by it.
            edges[low:high] = (begin, end)[low % 2 : 2 - high % 2]

    def clear(self) -> None:
        self._edges.clear()
