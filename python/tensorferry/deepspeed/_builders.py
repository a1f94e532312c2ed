"""Make DeepSpeed's op builders hand out our modules."""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

SWITCH = "TENSORFERRY_DEEPSPEED"

# Each builder's op. Our module for it has the same name after an underscore.
_OPS = {
    "AsyncIOBuilder": "async_io",
    "GDSBuilder": "gds",
    "PinMemoryBuilder": "pin_memory",
    "UtilsBuilder": "utils",
}


def install() -> None:
    """Import DeepSpeed, and serve its NVMe ops from now on, here and in child processes.

    Calling it again does nothing. Raises RuntimeError, with nothing changed, if this
    DeepSpeed is not laid out as we expect.
    """
    deepspeed = import_module("deepspeed")
    try:
        builders = import_module("deepspeed.ops.op_builder")
        all_ops = import_module("deepspeed.ops.op_builder.all_ops").ALL_OPS
        accelerator = import_module("deepspeed.accelerator").get_accelerator()
        _require(builders, "OpBuilder", "AsyncIOBuilder")
        _require(builders.OpBuilder, "load", "is_compatible")
        _require(accelerator, "get_op_builder", "create_op_builder", "export_envs")
    except (ImportError, AttributeError) as error:
        version = getattr(deepspeed, "__version__", "of unknown version")
        raise RuntimeError(
            f"tensorferry cannot replace DeepNVMe in DeepSpeed {version}, whose layout it does "
            f"not know: {error}. To use DeepSpeed's own ops, unset {SWITCH} and don't call "
            "tensorferry.deepspeed.install()"
        ) from error

    os.environ[SWITCH] = "1"
    if getattr(builders.AsyncIOBuilder, "load", None) is _load:
        return

    # Classes are changed in place, so that every name and instance made so far follows.
    for builder in _descendants(builders.OpBuilder):
        if getattr(builder, "NAME", None) in _OPS.values():
            _take_over(builder)
    served = {name: _serve(builders, name) for name in _OPS if hasattr(builders, name)}
    _redirect(accelerator, served)

    # Newer releases work this out on first use, from ALL_OPS.
    compatible_ops = vars(sys.modules["deepspeed.ops"]).get("__compatible_ops__", {})
    for builder in served.values():
        all_ops[builder.NAME] = builder()
        compatible_ops[builder.NAME] = builder().is_compatible()


def _require(owner: object, *names: str) -> None:
    for name in names:
        getattr(owner, name)


def _descendants(parent: type[object]) -> Iterator[type[object]]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)


def _load(self: Any, verbose: bool = False) -> ModuleType:
    return import_module(f"{__package__}._{self.NAME}")


def _is_compatible(self: Any, verbose: bool = False) -> bool:
    if self.NAME != "gds" or _has_gpu():
        return True
    if verbose:
        self.warning("gds moves CUDA tensors, and CUDA is missing: torch finds no GPU")
    return False


def _has_gpu() -> bool:
    # Unlike is_available(), this does not spoil CUDA for children forked later.
    return bool(import_module("torch").cuda.device_count())


def _take_over(builder: Any) -> None:
    builder.load = builder.jit_load = _load
    builder.is_compatible = _is_compatible


def _serve(builders: ModuleType, name: str) -> Any:
    """Make `name` a builder of our module, wherever it has been imported, and return it."""
    stock = builder = getattr(builders, name)
    if getattr(stock, "NAME", None) != _OPS[name]:
        # The accelerator lacks this op. Its placeholder stands for other ops too, so it stays.
        builder = _new_builder(builders, name)
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                # Plain attribute access would set off lazy modules.
                namespace = ModuleType.__getattribute__(module, "__dict__")
                if name in namespace and namespace[name] is stock:
                    namespace[name] = builder
    _take_over(builder)
    return builder


def _new_builder(builders: ModuleType, name: str) -> type:
    op = _OPS[name]
    members = {
        "NAME": op,
        "__module__": builders.__name__,
        "__init__": lambda self: builders.OpBuilder.__init__(self, op),
        "absolute_name": lambda self: f"{__package__}._{op}",
        "sources": lambda self: [],
    }
    return type(name, (builders.OpBuilder,), members)


def _redirect(accelerator: Any, served: dict[str, Any]) -> None:
    get, create = accelerator.get_op_builder, accelerator.create_op_builder
    exported = accelerator.export_envs
    accelerator.get_op_builder = lambda name: served[name] if name in served else get(name)
    accelerator.create_op_builder = lambda name: served[name]() if name in served else create(name)
    # The launcher passes variables with these prefixes on to other nodes.
    accelerator.export_envs = lambda: [*exported(), "TENSORFERRY"]
