"""Imported at start-up, by tensorferry_deepspeed.pth, when the switch is set.

Every Python process under the switch runs this, so it only waits for `import deepspeed`.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._builders import SWITCH, install


class _InstallingLoader:
    """Stands in for DeepSpeed's own loader until the package runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        install()


class _DeepSpeedFinder:
    def __init__(self, setting: str) -> None:
        self._setting = setting

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "deepspeed":
            return None
        # Raised here because Python prints and ignores an error at start-up.
        if self._setting.strip().lower() not in ("1", "on", "yes", "true"):
            raise ValueError(f"{SWITCH} must be 1 or 0, not {self._setting!r}")
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _InstallingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


if "deepspeed" in sys.modules:
    install()
else:
    sys.meta_path.insert(0, _DeepSpeedFinder(os.environ.get(SWITCH, "1")))
