"""Batches of many sequences of up to 32 tokens, which have kernels of their own."""

import random
from itertools import accumulate

import pytest
import torch

import reference
from checks import Expected, kernels_among
from spanattn import masks
from spanattn.masks import _lenient

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:spanattn falls back")]

BANDS = {
    "full": (None, reference.everything),
    "causal": (masks.causal(), reference.causal),
    "window": (masks.window(5, 2), reference.window(5, 2)),
}
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [(torch.bfloat16, 64, 64), (torch.float16, 128, 128), (torch.float16, 20, 13), (torch.bfloat16, 96, 40)],
    ids=str,
)
@pytest.mark.parametrize(("queries", "keys"), [(16, 16), (32, 32), (25, 17), (3, 31), (19, 2)])
@pytest.mark.parametrize("band", ["full", "causal"])
def test_equal_sequences(gpu, dtype, size, value_size, queries, keys, band):
    mask, rule = BANDS[band]
    visible = rule(queries, keys)
    inputs = gpu.inputs(150, queries, keys, 6, 2, size, value_size, dtype)
    gpu.check(*inputs, mask, visible, inside=visible.expand(150, 1, queries, keys))


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("seed", range(3))
def test_packed_among_long_sequences(gpu, size, band, seed):
    """Some have no queries or no keys, and some tokens at both ends are in no sequence."""
    rng, (mask, rule) = random.Random(seed), BANDS[band]
    lengths = [0, 1, 7, 15, 16, 17, 31, 32, 33, 150]
    q_offsets, k_offsets = (list(accumulate(rng.choices(lengths, k=70), initial=first)) for first in (5, 40))
    queries, keys = q_offsets[-1] + 50, k_offsets[-1] + 9
    packed = _lenient.packed(gpu.tensor(q_offsets), gpu.tensor(k_offsets))
    visible, inside = (reference.packed(q_offsets, k_offsets, queries, keys, r) for r in (rule, reference.everything))
    inputs = gpu.inputs(None, queries, keys, 8, 4, size, dtype=torch.bfloat16)
    gpu.check(*inputs, packed if mask is None else packed & mask, visible, inside=inside)


@pytest.mark.parametrize("padded_to", [30, 100, 200])
def test_padded(gpu, padded_to):
    q_lens, k_lens = (torch.randint(padded_to + 1, (90,)).tolist() for _ in range(2))
    mask = masks.padded(q_lens=gpu.tensor(q_lens), k_lens=gpu.tensor(k_lens)) & masks.causal()
    visible = reference.padded(q_lens, k_lens, padded_to, padded_to, reference.causal)
    inside = reference.padded(q_lens, k_lens, padded_to, padded_to)
    gpu.check(*gpu.inputs(90, padded_to, padded_to, 4, size=64), mask, visible, inside=inside)


@DTYPES
@pytest.mark.parametrize("scale", [-0.3, 0.0, 4.0, 3000.0])
def test_peaked_scores_and_the_gradient_of_lse(gpu, dtype, scale):
    q, k, v = gpu.inputs(200, 24, 24, 4, 2, 64, dtype=dtype)
    if scale > 100:  # an lse near zero would be lost in the rounding of such scores
        q, k = q.abs(), k.abs()
    dout, dlse = torch.randn_like(q) / 1000, torch.randn(200, 4, 24, device="cuda").transpose(1, 2) / 1000
    results = gpu.run(q, k, v, masks.causal(), dout=dout, dlse=dlse, scale=scale)
    Expected(q, k, v, reference.causal(24, 24), dout, dlse, scale=scale).assert_matches(results, unit_normal=False)


def test_they_serve_what_they_should(gpu):
    q, k, v = gpu.inputs(150, 16, 16, 2, size=64)
    names = ["short_attention", "short_backward_attention", "write_dq"]
    assert kernels_among(names, lambda: gpu.run(q, k, v, dout=q)) == names[:2]
    assert kernels_among(names, lambda: gpu.run(q, k, v, dout=q, deterministic=True)) == names[2:]
