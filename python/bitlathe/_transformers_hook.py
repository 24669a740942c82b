"""Teaches transformers to load quantized models, once it is imported. That takes seconds, so
`import bitlathe` must not do it."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_QUANTIZERS = "transformers.quantizers.auto"


def _teach() -> None:
    if importlib.util.find_spec("torch") is not None:
        importlib.import_module("bitlathe.nn._pretrained")


class _Finder:
    """Finds one module as usual, and acts after it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _QUANTIZERS:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        run = spec.loader.exec_module

        def run_and_teach(module: ModuleType) -> None:
            run(module)
            _teach()

        spec.loader.exec_module = run_and_teach
        return spec  # type: ignore[no-any-return]


def teach_transformers() -> None:
    if _QUANTIZERS in sys.modules:
        _teach()
    else:
        sys.meta_path.insert(0, _Finder())
