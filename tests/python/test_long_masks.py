"""Plans of long masks stay small, and give the same results as plans that take no short cut."""

import pytest
import torch

import spanattn
from checks import assert_l2_close
from spanattn import masks
from spanattn._runtime import passes
from spanattn.masks import _neighborhood
from spanattn.masks._terms import SPANS

BLOCK = 128


def plan_bytes(target, tokens, mask):
    q = target.randn(1, 1, 32).expand(tokens, 1, 32)
    return passes.plan_only(q, q, q, mask).nbytes


def assert_same_results(target, queries, keys, mask, plain_mask):
    q, k, v = target.inputs(None, queries, keys, heads=1)
    dout = torch.randn_like(q)
    for got, expected in zip(*(target.run(q, k, v, m, dout=dout) for m in (mask, plain_mask)), strict=True):
        assert torch.equal(got.isfinite(), expected.isfinite())
        assert expected.nan_to_num(neginf=0).any()
        assert_l2_close(got.nan_to_num(neginf=0), expected.nan_to_num(neginf=0).double(), target.dtype)


def key_row(kind, keep, queries):
    """Shows every query the same blocks of keys."""
    if kind == "dense":
        return masks.dense(keep.repeat_interleave(BLOCK))
    return masks.blocks(keep.expand(-(-queries // BLOCK), -1))


@pytest.mark.parametrize("kind", ["blocks", "dense"])
@pytest.mark.parametrize("layout", ["window", "packed"])
def test_the_plan_of_a_key_row_is_linear(native, layout, kind):
    def size(tokens):
        keep = torch.rand(tokens // BLOCK, device=native.device) < 0.9
        offsets = torch.arange(0, tokens + 1, 2048, device=native.device)
        local = masks.window(1023, 0) if layout == "window" else masks.packed(offsets)
        return plan_bytes(native, tokens, local & key_row(kind, keep, tokens))

    small, large = size(1 << 21), size(1 << 22)
    assert large <= 2 * small
    assert large < 4 << 20


@pytest.mark.parametrize("kind", ["blocks", "dense"])
def test_rows_that_share_a_key_rows_strips(native, kind):
    queries, keys = 700, 800 * BLOCK
    keep = torch.rand(800, device=native.device) < 0.05
    keep[-3:] = True
    layout = masks.packed([0, 130, 130, 400, queries], [0, 1000, 1100, 50_001, keys]) & masks.causal()
    every_row = masks.blocks(keep.repeat(-(-queries // BLOCK), 1))
    assert_same_results(native, queries, keys, layout & key_row(kind, keep, queries), layout & every_row)


@pytest.mark.parametrize("is_packed", [False, True])
def test_rows_with_more_strips_than_their_share(native, is_packed):
    """The queries see a block in each of 100 words, and so many rows make each one's share about 70 strips."""
    queries, words = 20 * BLOCK, 100
    keys = words * 32 * BLOCK
    columns = torch.arange(words) * 32 + torch.randint(32, (words,))
    first_rows = torch.randint(8, (words,))
    keep = torch.zeros(queries // BLOCK, keys // BLOCK, dtype=torch.bool)
    keep[:, columns] = torch.arange(queries // BLOCK)[:, None] >= first_rows
    q_ranges = torch.stack([first_rows * BLOCK, torch.full_like(first_rows, queries)], 1)
    stripes = masks.spans(q_ranges, torch.stack([columns, columns + 1], 1) * BLOCK)
    layout = masks.packed([0, 200, queries], [0, 5000, keys]) if is_packed else masks.causal()
    assert_same_results(native, queries, keys, layout & stripes, layout & masks.blocks(keep))


def test_thousands_of_spans_that_cover_most_queries(native):
    tokens, count = 1 << 15, 8192
    keys = torch.arange(count) * 4
    q_ranges = torch.stack([torch.randint(2000, (count,)), tokens - torch.randint(2000, (count,))], 1)
    stripes = masks.spans(q_ranges, torch.stack([keys, keys + 1], 1))
    # Within the window, each is no more than a short span.
    near = torch.stack([q_ranges[:, 0].maximum(keys), q_ranges[:, 1].minimum(keys + 101)], 1)
    short = masks.spans(near[near[:, 0] < near[:, 1]], torch.stack([keys, keys + 1], 1)[near[:, 0] < near[:, 1]])
    assert_same_results(native, tokens, tokens, stripes & masks.window(100, 0), short & masks.window(100, 0))


@pytest.mark.parametrize("coefficient", [None, [1.0, 0.5, 0.056], [0.1]])
@pytest.mark.parametrize(("tokens", "frames"), [(100, 3), (2500, 4), (3000, 40), (32760, 21), (257 * 300 - 1, 300)])
def test_a_neighborhoods_spans_are_its_blocks(tokens, frames, coefficient):
    rule = (tokens, frames, coefficient, 1.0)
    keep, ranges = torch.ops.spanattn.neighborhood(*rule), torch.ops.spanattn.neighborhood_spans(*rule)
    assert torch.all((ranges % BLOCK == 0) | (ranges == tokens))
    in_blocks = -(-ranges // BLOCK)
    assert torch.equal(masks.spans(in_blocks[:, :2], in_blocks[:, 2:]).to_dense(*keep.shape)[0, 0], keep)


def test_attention_under_a_neighborhood_of_spans(target, monkeypatch):
    as_blocks = masks.neighborhood(1500, 6)
    monkeypatch.setattr(_neighborhood, "_BYTES_OF_A_RUN", 0)
    assert_same_results(target, 1500, 1500, masks.neighborhood(1500, 6), as_blocks)
    with pytest.raises(ValueError, match="made for 1500 tokens"):
        target.attention(*target.inputs(None, 1600, 1600), masks.neighborhood(1500, 6))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_builds_a_neighborhood_of_spans(monkeypatch, dynamic):
    monkeypatch.setattr(_neighborhood, "_BYTES_OF_A_RUN", 0)

    def attend(q):
        return spanattn.attention(q, q, q, masks.neighborhood(len(q), 6))

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for q in (torch.randn(tokens, 1, 8) for tokens in (900, 1500)):
        assert torch.equal(compiled(q), attend(q))


def test_a_neighborhood_of_ten_million_tokens_holds_only_its_runs():
    term = _neighborhood.term(10_000_000, 21, None, 1.0)
    assert term.kind == SPANS
    assert term.tensors[0].untyped_storage().nbytes() < 40e6


def test_too_large_a_mask_is_refused_at_once(native):
    with pytest.raises(ValueError, match="runs of blocks, and the limit"):
        masks.neighborhood(100_000_000, 1000)
    # Views that repeat a little memory stand in for tensors that large.
    tokens = 1 << 19
    cells = torch.ones(2 * tokens, dtype=torch.bool, device=native.device).as_strided((tokens, tokens), (1, 1))
    with pytest.raises(ValueError, match="plan would take 33 GiB"):
        plan_bytes(native, tokens, masks.dense(cells))
    with pytest.raises(ValueError, match="more than 32 spans"):
        plan_bytes(native, 1 << 29, masks.spans([[0, 1]] * 33, [[0, 1]] * 33))
