"""Memory grows with the length, and work with the visible cells."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from checks import Target
from memory import peak_bytes
from spanattn import masks


def product_flops(function):
    with profile(activities=[ProfilerActivity.CPU], with_flops=True) as profiler:
        function()
    return sum(event.flops for event in profiler.events() if event.name == "aten::bmm")


@pytest.mark.parametrize("is_masked", [False, True])
def test_memory_is_far_below_a_byte_a_cell(target, is_masked):
    tokens = 12288 if target.device == "cpu" else 65536
    q, k, v = target.inputs(1, tokens, tokens, heads=1, size=8)
    mask = masks.packed([0, 100, tokens]) & masks.spans([[0, tokens]], [[0, tokens]], [1]) if is_masked else None
    peak = peak_bytes(target.device, lambda: target.run(q, k, v, mask, dout=torch.ones_like(q)))
    assert q.nbytes < peak < tokens**2 / 3


@pytest.mark.parametrize("shape", [(6000, 8), (8, 6000)], ids=str)
def test_drawing_slanted_spans_takes_memory_for_the_cells_alone(shape):
    mask = masks.spans([[0, shape[0]]], [[0, shape[1]]], [1])
    assert peak_bytes("cpu", lambda: mask.to_dense(*shape)) < 32 * shape[0] * shape[1]


DIAGONAL = [[start, start + 128] for start in range(0, 2048, 128)]
SPARSE_MASKS = {
    "window": masks.window(64, 0),
    "packed": masks.packed(list(range(0, 2049, 128))),
    "padded": masks.padded([1024], [256]),
    "spans": masks.spans(DIAGONAL, DIAGONAL[::-1]),
    "blocks": masks.blocks(torch.eye(16, dtype=torch.bool)),
    "dense": masks.dense(torch.eye(2048, dtype=torch.bool)),
    "sink_and_window": masks.causal() & (masks.window(32, 0) | masks.spans([[0, 2048]], [[0, 4]])),
}


@pytest.mark.parametrize("name", SPARSE_MASKS)
def test_portable_on_the_host_skips_hidden_tiles(name):
    host = Target("cpu", "portable")
    q, k, v = host.inputs(1, 2048, 2048, heads=1, size=8)
    flops = product_flops(lambda: host.run(q, k, v, SPARSE_MASKS[name], dout=torch.ones_like(q)))
    # Seven products: two forwards, five backwards.
    assert 0 < flops < 7 * 2 * 2048 * 2048 * 8 / 10
