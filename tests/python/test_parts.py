"""Calls on parts of a problem that merge in place, as chunks and rings make them."""

import math
from itertools import pairwise, product

import pytest
import torch

import reference
from checks import Expected, Results, assert_identical
from spanattn import masks
from spanattn._runtime import passes
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.options import Options
from spanattn._runtime.results import Results as Written
from spanattn._runtime.results import Wanted
from spanattn.masks import _lenient
from spanattn.masks._geometry import Extent, Part
from spanattn.masks._placement import Placement

pytestmark = pytest.mark.each_cpu_level

QUERIES, KEYS, HEADS = 300, 333, 4
CU_Q, CU_K = [5, 40, 40, 210, 290], [0, 70, 75, 260, 320]
Q_RANGES, K_RANGES, KINDS = [[0, 200], [90, 300], [20, 140]], [[10, 250], [100, 333], [130, 300]], [1, 2, 3]
KEEP = torch.rand(HEADS, 7, 11, generator=torch.Generator().manual_seed(0)) < 0.5
SHOWN = torch.rand(HEADS, QUERIES, KEYS, generator=torch.Generator().manual_seed(0)) < 0.5

# The batch, the mask, and the plain mask.
MASKS = {
    "none": (2, None, None),
    "causal": (2, masks.causal(), reference.causal(QUERIES, KEYS)),
    "top_left": (1, masks.causal("top_left"), reference.causal_top_left(QUERIES, KEYS)),
    "window": (1, masks.window(50, 9), reference.window(50, 9)(QUERIES, KEYS)),
    "packed": (
        None,
        _lenient.packed(CU_Q, CU_K) & masks.causal(),
        reference.packed(CU_Q, CU_K, QUERIES, KEYS, reference.causal),
    ),
    "padded": (
        2,
        masks.padded([290, 120], [100, 333]) & masks.window(80, 0),
        reference.padded([290, 120], [100, 333], QUERIES, KEYS, reference.window(80, 0)),
    ),
    "spans": (1, masks.spans(Q_RANGES, K_RANGES, KINDS), reference.spans(Q_RANGES, K_RANGES, KINDS, QUERIES, KEYS)),
    "blocks": (1, masks.blocks(KEEP, (48, 32)), reference.blocks(KEEP, 48, 32, QUERIES, KEYS)),
    "dense": (1, masks.dense(SHOWN), SHOWN),
}
# Of the queries and of the keys.
CUTS = {"aligned": ([0, 128, QUERIES], [0, 128, 256, KEYS]), "odd": ([0, 37, 181, QUERIES], [0, 1, 150, 150, KEYS])}


def merge_forward(q, k, v, placement, options, results, spare_processors=0):
    passes.forward(PlacedCall(q, k, v, placement, options), results, merges=True, spare_processors=spare_processors)


def in_parts(q, k, v, dout, mask, options, cuts):
    """`Results` from a call for each part, with two query heads and their key head in each."""
    whole = Extent.of(q, k)
    placement = Placement(() if mask is None else mask._terms, whole, q.device)
    out = torch.full_like(dout, math.nan, dtype=torch.float32)
    lse = torch.full_like(out[..., 0], -math.inf)
    dq, dk, dv = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (q, k, v))
    for is_backward, queries, keys, head in product((False, True), *map(pairwise, cuts), (0, 2)):
        narrow = placement.narrowed(Part(whole, range(*queries), range(*keys), range(head, head + 2)))
        rows = (..., slice(*queries), slice(head, head + 2), slice(None))
        columns = (..., slice(*keys), slice(head // 2, head // 2 + 1), slice(None))
        slopes = None if options.alibi_slopes is None else options.alibi_slopes[head : head + 2]
        own, inputs = options._replace(alibi_slopes=slopes), (q[rows], k[columns], v[columns])
        own_results = Written(out[rows], lse[rows[:-1]])
        if is_backward:
            into = (dq[rows], dk[columns], dv[columns])
            call = PlacedCall(*inputs, narrow, own)
            passes.backward(call, own_results, dout[rows], into=into, accumulate=True, spare_processors=3)
        else:
            merge_forward(*inputs, narrow, own, own_results, spare_processors=3)
    assert out[lse == -math.inf].isnan().all(), "a row that saw no key was written"
    return Results(out.masked_fill((lse == -math.inf)[..., None], 0), lse, dq, dk, dv)


@pytest.mark.parametrize("cuts", CUTS)
@pytest.mark.parametrize("name", MASKS)
def test_parts_merge_to_the_whole(target, name, cuts):
    batch, mask, visible = MASKS[name]
    q, k, v = target.inputs(batch, QUERIES, KEYS, HEADS, 2, 64)
    dout = torch.randn_like(q)
    results = in_parts(q, k, v, dout, mask, Options(backend=target.backend, deterministic=cuts == "odd"), CUTS[cuts])
    Expected(q, k, v, visible, dout).assert_matches(results)


@pytest.mark.parametrize("cuts", CUTS)
@pytest.mark.parametrize("name", ["none", "packed", "padded"])
@pytest.mark.parametrize("has_alibi", [False, True])
def test_alibi_and_dropout_are_those_of_the_whole(target, name, cuts, has_alibi):
    batch, mask, _ = MASKS[name]
    dtype = torch.float16 if target.dtype == torch.bfloat16 else None  # the tolerance is finer than bfloat16
    q, k, v = target.inputs(batch, QUERIES, KEYS, HEADS, 2, 64, dtype=dtype)
    dout, slopes = torch.randn_like(q), target.tensor([0.02, 0.01, 0.005, 0.03], torch.float32)
    options = Options(
        alibi_slopes=slopes if has_alibi else None, dropout_p=0.3, dropout_seed=target.tensor([77]), backend="portable"
    )
    wide, placement = [t.double() for t in (q, k, v)], None if mask is None else mask._placement(q, k)
    call = PlacedCall(*wide, placement, options)
    whole = passes.forward(call, Wanted(lse=True))
    expected = (*whole[:2], *passes.backward(call, whole, dout.double()))
    results = in_parts(q, k, v, dout, mask, options._replace(backend=target.backend), CUTS[cuts])
    tolerance = 1e-5 if q.dtype == torch.float32 else 5e-3
    torch.testing.assert_close(tuple(results), expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_rows_that_see_no_key_keep_their_bits(target):
    q, k, v = target.inputs(None, 200, 50)
    out, lse = target.randn(200, 2, 32, dtype=torch.float32), target.randn(200, 2, dtype=torch.float32)
    before = out.clone(), lse.clone()
    merge_forward(q, k, v, masks.causal()._placement(q, k), Options(backend=target.backend), Written(out, lse))
    assert_identical((out[:150], lse[:150]), [tensor[:150] for tensor in before])
    assert (lse[150:] > before[1][150:]).all()


def test_huge_scores_merge_to_a_mean_of_the_values(target):
    q, k, v = target.inputs(None, 4, 1, size=64)
    q, k = torch.full_like(q, 2048), torch.full_like(k, 2048)
    out, lse = torch.empty_like(q, dtype=torch.float32), torch.full_like(q[..., 0], -math.inf, dtype=torch.float32)
    for _ in range(2):
        merge_forward(q, k, v, None, Options(backend=target.backend), Written(out, lse))
    torch.testing.assert_close(out, v.float().expand_as(out), rtol=2e-3, atol=0)


def test_merging_refuses_what_it_cannot_do():
    q = torch.randn(4, 2, 8, dtype=torch.bfloat16)
    out, lse = torch.zeros(4, 2, 8), torch.zeros(4, 2)
    with pytest.raises(TypeError, match="the out to merge into is bfloat16; it must be float32"):
        merge_forward(q, q, q, None, Options(), Written(out.bfloat16(), lse))
    with pytest.raises(ValueError, match="apply them once"):
        merge_forward(q, q, q, None, Options(sinks=torch.zeros(2)), Written(out, lse))
    with pytest.raises(ValueError, match="spare_processors is -1"):
        merge_forward(q, q, q, None, Options(), Written(out, lse), spare_processors=-1)
    whole = Extent(1, 6, 4, 2)
    outside = Placement((), whole, q.device).narrowed(Part(whole, range(3, 7), range(4), range(2)))
    with pytest.raises(ValueError, match=r"part\.first_query is 3 and the call has 4 of the whole problem's 6"):
        merge_forward(q, q, q, outside, Options(), Written(out, lse))
    assert not out.any()
