"""Imported at start-up, by tensorferry.pth, when the switch is set.

Most processes under the switch never import torch, and would spend most of their added time on
the package's __init__. So the switch is imported beneath an empty package, which then makes way.
"""

import os
import sys

_empty = type(sys)("tensorferry")
_empty.__path__ = [os.path.join(os.path.dirname(__file__), "tensorferry")]
sys.modules.setdefault("tensorferry", _empty)
try:
    __import__("tensorferry._switch.start_up")
finally:
    if sys.modules["tensorferry"] is _empty:
        del sys.modules["tensorferry"]
