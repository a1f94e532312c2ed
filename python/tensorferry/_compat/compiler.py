"""The insides of torch.compile."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .lookup import find

_Function = TypeVar("_Function", bound=Callable[..., Any])

_disable_dynamo = find("torch", "_disable_dynamo")


def never_compiled(function: _Function) -> _Function:
    """torch.compile runs it as it is. The public way imports the compiler at once."""
    wrapped: _Function = (_disable_dynamo or torch.compiler.disable)(function)
    return wrapped


def never_compiled_nor_importing(function: _Function) -> _Function:
    """As never_compiled, whose first call imports the compiler: seconds, and 100 MB or more."""
    disabled = never_compiled(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(call.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return disabled
    return cast(_Function, functools.update_wrapper(call, function))
