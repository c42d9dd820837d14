"""Python runs this as it starts under `spanattn run`. It switches torch, transformers and LightX2V as they load."""

import os
import runpy
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

folder = os.path.dirname(__file__)
# By their paths, since importing spanattn would make every process import torch, and may be what is importing it.
hooks = runpy.run_path(os.path.join(folder, os.pardir, "_on_import.py"))
hooks["after_import"](
    "torch", lambda: runpy.run_path(os.path.join(folder, os.pardir, "_provider.py"))["register"](True)
)
hooks["after_import"](
    "transformers.modeling_utils", lambda: import_module("spanattn.compat.transformers._default").make_default()
)
hooks["register_with_lightx2v_on_import"]()  # for the versions that load no plug-ins

hidden = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != folder])
if hidden is not None and hidden.loader is not None:
    sys.modules["sitecustomize"] = module = module_from_spec(hidden)
    hidden.loader.exec_module(module)
