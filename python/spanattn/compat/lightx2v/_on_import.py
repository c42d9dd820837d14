"""Calls `register` once LightX2V has imported its attention classes. This file is also run without its package."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_ATTENTION_PACKAGE = "lightx2v.common.ops.attn"


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _ATTENTION_PACKAGE or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                from spanattn.compat.lightx2v import register

                execute(module)
                register()

            loader.exec_module = execute_and_register
        return spec


def register_on_import() -> None:
    sys.meta_path.insert(0, _Finder())
