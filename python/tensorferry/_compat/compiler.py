"""The insides of torch.compile."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .lookup import find

_Function = TypeVar("_Function", bound=Callable[..., Any])

_disable_dynamo = find("torch", "_disable_dynamo")


def never_compiled(function: _Function) -> _Function:
    """torch.compile runs it as it is. The public way imports the compiler at once."""
    wrapped: _Function = (_disable_dynamo or torch.compiler.disable)(function)
    return wrapped
