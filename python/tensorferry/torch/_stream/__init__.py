"""Models whose weights are read from their checkpoint as they are used.

From the bottom up: `blocks` reads and checks bytes, `sources` says how a tensor is made of them,
`lazy` records that from torch's operators, and `transfer` carries it out. `supply` has the parts
of `weights` in memory in time, with `order`, `buffers` and `resident`, within `limits`. `backing`
and `operators` put that behind DiskTensors, which `model` puts in a module's `slots`, and in
the `attributes` that repeat them.

For `training`, changed weights have `places`, and `gradients` are written as they are made.
An optimizer's thread changes a weight through a `rewrite`.
`ranks` average them, so `wrappers` that would do so are refused.
"""

from .lazy import defer, evaluate, open_checkpoint, read
from .model import attach, statistics, stream

__all__ = ["attach", "defer", "evaluate", "open_checkpoint", "read", "statistics", "stream"]
