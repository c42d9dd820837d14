"""Forward tiles whose rows hold several of a key head's query heads."""

import random
from itertools import accumulate
from unittest import mock

import pytest
import torch

import reference
import spanattn
from random_call import kept_cells
from spanattn import masks

pytestmark = pytest.mark.gpu


def queries_a_tile(gpu, inputs, mask=None, **options):
    return spanattn.explain(*inputs, mask, backend=gpu.backend, **options).tile_shape[0]


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (192, 128), (256, 256), (20, 131)])
@pytest.mark.parametrize(
    ("group", "queries", "tile"), [(2, 50, 64), (3, 60, 32), (4, 150, 32), (5, 40, 16), (7, 33, 16), (16, 37, 16)]
)
@pytest.mark.parametrize("keys", [333, 4500])  # the longer rows are cut too
def test_groups_of_any_size(gpu, size, value_size, group, queries, tile, keys):
    inputs = gpu.inputs(2, queries, keys, 2 * group, 2, size, value_size, torch.bfloat16)
    assert queries_a_tile(gpu, inputs) == tile or size <= 64
    gpu.check(*inputs, masks.causal(), reference.causal(queries, keys), gradients=False)


@pytest.mark.parametrize("keys", [700, 5000])
@pytest.mark.parametrize("queries", [1, 21])
def test_each_head_has_its_own_options(gpu, queries, keys):
    inputs, visible = gpu.inputs(1, queries, keys, 12, 2, 128), torch.rand(queries, keys) < 0.5
    bias, sinks, slopes = gpu.randn(12, queries, keys), gpu.randn(12) + 6, torch.rand(12, device="cuda") / 64
    mask, options = masks.dense(visible), {"bias": bias, "sinks": sinks, "alibi_slopes": slopes, "dropout_p": 0.25}
    assert queries_a_tile(gpu, inputs, mask, **options) <= 32

    plain = {
        "bias": bias - slopes.double()[:, None, None] * gpu.tensor(reference.offset(queries, keys)).abs(),
        "sinks": sinks,
        "dropout_factor": gpu.tensor(kept_cells(5, 0.25, 0, 12, queries, keys)).double() / 0.75,
    }
    with mock.patch("torch.randint", return_value=gpu.tensor([5])):
        gpu.check(*inputs, mask, visible, plain_options=plain, **options)


def test_packed_documents(gpu):
    offsets = list(accumulate(random.Random(0).choices(range(1, 300), k=20), initial=0))
    inputs, mask = gpu.inputs(None, offsets[-1], offsets[-1], 8, 2, 128), masks.packed(offsets) & masks.causal()
    assert queries_a_tile(gpu, inputs, mask) == 32
    gpu.check(*inputs, mask, reference.packed(offsets, offsets, offsets[-1], offsets[-1], reference.causal))


def test_heads_are_not_packed_where_their_tiles_differ_or_bits_must_not_depend_on_the_batch(gpu):
    inputs = gpu.inputs(1, 40, 500, 8, 2, 128)
    assert queries_a_tile(gpu, inputs, masks.dense(torch.rand(8, 40, 500) < 0.5)) == 128
    assert queries_a_tile(gpu, inputs, deterministic=True) == 128
