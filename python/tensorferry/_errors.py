"""Errors about a file's contents, which an `except` written for the stock library catches too."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the package.
if TYPE_CHECKING:
    from typing import Any


class FormatError(ValueError, RuntimeError):
    """A file is damaged, or is not of the format that was asked for."""

    __module__ = "tensorferry"


class ChecksumError(FormatError):
    """A file's bytes are not the ones that were saved."""

    __module__ = "tensorferry"


SAFETENSOR_ERROR = "safetensors.SafetensorError"
_ADVICE = "If it was changed on purpose, "
_combined: dict[tuple[type, type], type] = {}


def also(error: BaseException, name: str) -> BaseException:
    """A copy of an error that is of the named class too.

    If that one's module has not been imported, nobody can be catching it, and this changes nothing.
    """
    module, _, attribute = name.rpartition(".")
    own, other = type(error), getattr(sys.modules.get(module), attribute, None)
    if not isinstance(other, type) or isinstance(error, other):
        return error
    if (own, other) not in _combined:

        def reduce(self: BaseException) -> tuple[Any, ...]:
            return also, (own(*_arguments(self)), name)

        members = {"__module__": own.__module__, "__reduce__": reduce}
        _combined[own, other] = type(own.__name__, (own, other), members)
    copy: BaseException = _combined[own, other](*_arguments(error))
    return copy.with_traceback(error.__traceback__)


def readvised(error: ChecksumError) -> ChecksumError:
    """The same error, for a call under the switch, which takes no check=False."""
    problem = str(error).partition(f". {_ADVICE}")[0]
    error.args = (f"{problem}. {_ADVICE}load it with tensorferry's switch off",)
    return error


def _arguments(error: BaseException) -> tuple[Any, ...]:
    has_path = isinstance(error, OSError) and error.filename is not None
    return (*error.args, getattr(error, "filename", None)) if has_path else error.args


class LoadErrors:
    """A context manager around a load. A file that ends too soon gives a FormatError as well."""

    def __init__(self, stock: str | None = None, *, has_check: bool = True) -> None:
        """`stock` names what the original raises. `has_check`: the call takes check=False."""
        self._stock, self._has_check = stock, has_check

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            return
        raised = error
        if isinstance(error, EOFError) and not isinstance(error, FormatError):
            raised = also(FormatError(*error.args), "builtins.EOFError")
        elif isinstance(error, ChecksumError) and self._has_check:
            raised = ChecksumError(f"{error}. {_ADVICE}pass check=False")
        if self._stock and isinstance(raised, FormatError):
            raised = also(raised, self._stock)
        if raised is not error:
            try:
                raise raised.with_traceback(traceback) from error.__cause__
            finally:
                del raised, error  # A cycle through this frame would keep the tensors alive.
