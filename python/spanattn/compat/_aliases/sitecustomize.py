"""Python runs this as it starts under `spanattn run`. It serves the versions of LightX2V that load no plug-ins."""

import os
import runpy
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

folder = os.path.dirname(__file__)
# By its path, since importing spanattn would make every process import torch.
runpy.run_path(os.path.join(folder, os.pardir, "lightx2v", "_on_import.py"))["register_on_import"]()

hidden = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != folder])
if hidden is not None and hidden.loader is not None:
    sys.modules["sitecustomize"] = module = module_from_spec(hidden)
    hidden.loader.exec_module(module)
