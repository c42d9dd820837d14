"""A call goes down once: no module imports one from a layer above it."""

import re
from pathlib import Path

import pytest

import spanattn

PACKAGE = Path(spanattn.__file__).parent
USERS = {"cli", "compat", "distributed"}
ABOVE = {"_api": USERS, "_ops": {*USERS, "_api"}}
ABOVE |= {name: {*USERS, "_api", "_ops"} for name in ("_runtime", "masks", "portable", "triton")}


@pytest.mark.parametrize("layer", ABOVE)
def test_imports_go_downwards(layer):
    source = "".join(path.read_text() for path in (PACKAGE / layer).rglob("*.py"))
    imported = set(re.findall(r"(?:from|import) spanattn(?:\.| import )(\w+)", source))
    assert "_runtime" in imported
    assert not imported & ABOVE[layer]
