"""Master weights, which our AdamW's state has and torch's lacks."""

import weakref

KEY = "master_weight"
# The live optimizers that can start their masters from the parameters.
optimizers: weakref.WeakSet[object] = weakref.WeakSet()
