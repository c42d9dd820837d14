"""Triton's kernels compile for GPUs that the tests never run on, and fit them."""

import os
import re
from dataclasses import replace

import pytest
import torch

from memory import peak_bytes
from spanattn import masks

pytest.importorskip("triton", minversion="3.6")
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing")

from spanattn.triton import _launch, _pattern, _reach, _tiles  # noqa: E402
from triton_targets import (  # noqa: E402
    GPUS,
    TENSOR_MEMORY_COLUMNS,
    compile_for,
    launches_of,
    loops_with_products,
    unwritten_uniform_registers,
)

BLOCKS = masks.blocks(torch.ones(2, 2, dtype=torch.bool))
ROWS = [
    (dtype, size)
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
    for element_bytes, size in _tiles.TILES["hopper"]
    if element_bytes == dtype.itemsize
]


def inputs(dtype=torch.bfloat16, size=128, batch=1, tokens=256, heads=4):
    return [torch.zeros(batch, tokens, heads, size, dtype=dtype)] * 3


def fitting(architecture, launch):
    compiled = compile_for(architecture, launch)
    assert compiled.shared_bytes <= GPUS[architecture].shared_kib * 1024, launch.config
    assert compiled.tensor_columns <= TENSOR_MEMORY_COLUMNS, launch.config
    assert architecture != "sm_90" or not unwritten_uniform_registers(compiled.sass()), launch.config
    return compiled


@pytest.mark.parametrize("architecture", [name for name in GPUS if name not in ("sm_80", "sm_90")])
def test_each_pass_fits_and_uses_matrix_instructions(architecture):
    forward, *_, keys = launches_of(architecture, *inputs())
    for launch in (forward, keys):
        assert GPUS[architecture].instruction in fitting(architecture, launch).assembly


def test_hoppers_loops_over_full_tiles_spill_nothing():
    for launch in launches_of("sm_90", *inputs()):
        compiled = fitting("sm_90", launch)
        assert "C75" not in compiled.log, "ptxas serialised the products"
        assert "cp.async" in compiled.assembly
        sass = compiled.sass()
        assert not re.search(r"VIMNMX\.RELU R\d+, P", sass), "see tests/cpp/check-sass.sh"
        assert not re.search(r"\b(LDL|STL)", min(loops_with_products(sass), key=len)), launch.kernel


@pytest.mark.parametrize("pages", [{"page_table": [[0]]}, {"first_slots": [1]}], ids=lambda pages: next(iter(pages)))
def test_either_half_of_paging_compiles_alone(pages):
    (launch,) = launches_of("sm_90", *inputs(size=64), masks.padded(k_lens=[9]), gradients=False, **pages)
    fitting("sm_90", launch)


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_the_kernel_of_reaches_compiles(architecture):
    lists, _ = launches_of(architecture, *inputs(), BLOCKS, gradients=False)
    arguments = (lists.arguments[0].sequences, torch.zeros(3, dtype=torch.int64))
    fitting(architecture, _launch.Launch(_reach.reach_kernel, 1, arguments, replace(lists.config, warps=1)))


def test_keys_and_values_of_different_widths():
    """With tiles of their own widths, this kernel reads the wrong memory."""
    q, k, _ = inputs(torch.float32, 64)
    fitting("sm_90", *launches_of("sm_90", q, k, inputs(torch.float32, 32)[0], gradients=False))


@pytest.mark.stress
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "sizes", [(16, 8), (6, 5), (32, 16), (20, 6), (16, 64), (50, 7), (128, 64), (99, 6), (8, 250)], ids=str
)
def test_hopper_compiles_narrow_and_unaligned_heads_rightly(dtype, sizes):
    q, k, _ = inputs(dtype, sizes[0])
    for launch in launches_of("sm_90", q, k, inputs(dtype, sizes[1])[0]):
        fitting("sm_90", launch)


def test_a_new_length_or_mask_compiles_nothing():
    def variants(mask=None, **shape):
        launches = launches_of("sm_90", *inputs(**shape), mask)
        return [
            (launch.kernel.__name__, launch.config, _launch._type_of(launch.arguments))
            for launch in launches
            if launch.kernel.__name__ != "lists_kernel"
        ]

    usual = variants()
    assert len(usual) == 3
    for shape in ({"tokens": 1}, {"tokens": 17}, {"batch": 3}, {"heads": 1}):
        assert variants(**shape) == usual
    spans, cells = masks.spans([[0, 9]], [[3, 200]]), masks.dense(torch.ones(256, 256, dtype=torch.bool))
    for mask in (masks.window(1, 16), masks.packed([0, 1, 256]), masks.padded([16]), BLOCKS, spans & cells):
        assert variants(mask) == usual


@pytest.mark.parametrize("kind", ["spans", "blocks", "function", "documents"])
def test_planning_both_passes_takes_far_below_a_byte_a_cell(kind, monkeypatch):
    tokens = 4096
    monkeypatch.setattr(_pattern, "_CELLS_A_PIECE", 1)
    mask = {
        "spans": masks.spans([[0, tokens]], [[0, tokens]], [1]),
        "blocks": masks.blocks(torch.ones(32, tokens, dtype=torch.bool), (128, 1)) | masks.window(9, 0),
        "function": masks.from_function(lambda b, h, i, j: (i + j) % 3 > 0, tokens, tokens),
        "documents": masks.documents(torch.arange(tokens) // 100) | masks.window(300, 0),
    }[kind]
    qkv = inputs(size=8, tokens=tokens, heads=1)
    assert peak_bytes("cpu", lambda: launches_of("sm_90", *qkv, mask)) < tokens**2


@pytest.mark.stress
@pytest.mark.parametrize("kind", ["lean", "options", "paged"])
@pytest.mark.parametrize(("dtype", "size"), ROWS, ids=str)
@pytest.mark.parametrize("architecture", GPUS)
def test_every_row_of_the_table_fits(architecture, dtype, size, kind):
    bias = torch.zeros(256, 256, requires_grad=True)
    keywords = {
        "lean": {"mask": BLOCKS},
        "options": {"bias": bias, "softcap": 9.0, "alibi_slopes": [1.0] * 4, "sinks": [1.0] * 4, "dropout_p": 0.1},
        "paged": {"mask": masks.padded(k_lens=[9]), "page_table": [[0]], "first_slots": [1], "gradients": False},
    }
    for launch in launches_of(architecture, *inputs(dtype, size), **keywords[kind]):
        assembly = fitting(architecture, launch).assembly
        if dtype.itemsize == 2 and size <= 256 and launch.kernel.__name__ != "lists_kernel":
            assert GPUS[architecture].instruction in assembly
