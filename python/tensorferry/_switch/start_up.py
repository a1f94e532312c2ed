"""Imported at start-up, by _tensorferry_start_up, when the switch is set."""

import os

from .._imports import is_switched_on
from . import SWITCH, install

if is_switched_on(SWITCH, os.environ.get(SWITCH, "1"), ["torch", "safetensors"]):
    install()
