"""Python's reading of the header against a C compiler's."""

import ctypes
import subprocess
from importlib.metadata import version
from pathlib import Path

import torch

import spanattn
from spanattn._runtime import abi, views
from spanattn.masks import _neighborhood, _terms


def assert_holds_in_c(claims):
    source = "#include <spanattn/spanattn.h>\n" + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims)
    include = Path(__file__).parents[2] / "include"
    command = ["cc", "-std=c11", "-pedantic-errors", "-fsyntax-only", f"-I{include}", "-xc", "-"]
    compiled = subprocess.run(command, input=source, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr


def test_structs_have_the_compilers_layout():
    claims = []
    for name, struct in abi.STRUCTS.items():
        claims.append(f"sizeof(spanattn_{name}) == {ctypes.sizeof(struct)}")
        for field, kind in struct._fields_:
            claims.append(f"offsetof(spanattn_{name}, {field}) == {getattr(struct, field).offset}")
            claims.append(f"sizeof(((spanattn_{name}*)0)->{field}) == {ctypes.sizeof(kind)}")
    assert_holds_in_c(claims)


def test_constants_have_the_headers_values():
    dtypes = ("bfloat16", "float16", "float32", "float64", "int32", "int64", "bool")
    constants = {
        **{name: views.dtype_code(name, getattr(torch, name)) for name in dtypes},
        **{name: getattr(abi, name) for name in ("HOST", "CUDA", "OTHER_DEVICE", "UNSUPPORTED")},
        **{name: getattr(_terms, name) for name in ("BAND", "SPANS", "BLOCKS", "DENSE", "AND", "OR")},
        **{name: getattr(_terms, name) for name in ("INDICES", "DOCUMENTS", "BITS")},
        **{f"BITS_{name}": getattr(_terms, name) for name in ("REGION", "SQUARE")},
        **{name: getattr(_terms, name) for name in ("BOTTOM_RIGHT", "TOP_LEFT")},
        **abi.BACKEND_IDS,
        "NEIGHBORHOOD_BLOCK": _neighborhood.BLOCK,
    }
    assert_holds_in_c(f"SPANATTN_{name.upper()} == {value}" for name, value in constants.items())


def test_the_library_and_the_package_have_one_version():
    assert spanattn.__version__ == version("spanattn")


def test_the_example_of_the_docs_compiles():
    root = Path(__file__).parents[2]
    example = (root / "docs" / "c-api.md").read_text().split("```cpp\n")[1].split("```")[0]
    command = ["c++", "-std=c++20", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-I{root}/include", "-xc++", "-"]
    compiled = subprocess.run(command, input=example, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
