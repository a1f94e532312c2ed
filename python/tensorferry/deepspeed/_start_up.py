"""Imported at start-up, by tensorferry_deepspeed.pth, when the switch is set.

Every Python process under the switch runs this, so it only waits for `import deepspeed`.
"""

import os

from .._imports import after_import, is_switched_on
from ._builders import SWITCH, install

if is_switched_on(SWITCH, os.environ.get(SWITCH, "1"), ["deepspeed"]):
    after_import("deepspeed", install)
