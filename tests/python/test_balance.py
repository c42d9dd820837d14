"""Layouts for many ranks: their work, their traffic and their memory. One process plays each rank in turn."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import reference
from checks import Expected, Results
from parallel_cases import CASES, cases, inputs
from spanattn import masks
from spanattn._runtime import passes
from spanattn.distributed._layout import Layout
from spanattn.distributed._rehearsal import Rehearsal
from spanattn.distributed._schedule import Schedule
from spanattn.distributed._traffic import Traffic
from spanattn.distributed._work import Work

TOKENS = 75600
POSITIONS = torch.arange(TOKENS)


def packed(lengths):
    """The causal mask, and each query's visible cells."""
    offsets = torch.tensor([0, *accumulate(lengths)]).clamp(max=TOKENS)
    assert offsets[-1] == TOKENS
    starts = offsets[torch.searchsorted(offsets, POSITIONS, right=True) - 1]
    return masks.packed(offsets) & masks.causal(), POSITIONS - starts + 1


def blocks(mask, keep):
    return mask, (keep * POSITIONS.div(128, rounding_mode="floor").bincount()).sum(1)[POSITIONS // 128]


WIDTHS = [1.0, 0.5, 0.056]
MASKS = {
    "causal": (masks.causal(), POSITIONS + 1),
    "short_documents": packed(64 + (37 * i * i + 101 * i) % 1409 for i in range(110)),
    "long_documents": packed([30000, 900, 4700, 21000, 12000, 7000]),
    "window": (masks.window(1023, 0), (POSITIONS + 1).clamp(max=1024)),
    "wide_window": (masks.window(16383, 0), (POSITIONS + 1).clamp(max=16384)),
    "neighborhood": blocks(masks.neighborhood(TOKENS, 21), reference.original_neighborhood(TOKENS, 21)),
    "current_neighborhood": blocks(
        masks.neighborhood(TOKENS, 21, coefficient=WIDTHS), reference.current_neighborhood(TOKENS, 21, WIDTHS)
    ),
}


def positions(stretches):
    return torch.tensor([token for stretch in stretches for token in stretch], dtype=torch.int64)


@pytest.mark.parametrize("name", MASKS)
def test_eight_ranks_share_the_work_and_the_tokens_evenly(name):
    mask, cells = MASKS[name]
    layout = Layout(Work(TOKENS, mask), 8, 8)
    held = [positions(stretches) for stretches in layout.tokens]
    assert torch.equal(torch.cat(held).sort().values, POSITIONS)
    work = [cells[own].sum().item() for own in held]
    assert max(work) <= 1.05 * sum(work) / 8
    assert max(map(len, held)) <= 1.01 * TOKENS / 8
    assert sum(map(len, layout.tokens)) <= 15
    assert all(stretch.start % 128 == 0 for stretches in layout.tokens for stretch in stretches)
    assert [Schedule(layout.routes, rank).cells() for rank in range(8)] == work


def test_a_causal_mask_gets_zigzag():
    chunks = [range(4096 * n, 4096 * (n + 1)) for n in range(8)]
    zigzag = [[chunks[rank], chunks[7 - rank]] for rank in range(3)] + [[range(3 * 4096, 5 * 4096)]]
    assert Layout(Work(8 * 4096, masks.causal()), 4, 4).tokens == zigzag


def test_a_window_over_a_million_tokens_moves_little_and_merges_nothing():
    tokens = 1 << 20
    full, window = (Layout(Work(tokens, mask), 8, 8).routes for mask in (None, masks.window(1023, 0)))
    assert sum(full.received_keys()) == 7 * tokens
    assert sum(window.received_keys()) == 7 * 1024
    assert len(window.steps) == 2
    assert not any(Schedule(window, rank).merged for rank in range(8))


@pytest.mark.parametrize(("ranks", "ring_size"), [(8, 8), (13, 13), (12, 6)])
@pytest.mark.parametrize("name", CASES)
def test_many_ranks_compute_the_whole(name, ranks, ring_size):
    batch, mask, visible, _ = cases(900)[name]
    q, k, v, *_ = inputs(batch or 1, 900)
    out, lse = torch.full_like(q[..., :16], torch.nan), torch.full_like(q[..., 0], torch.nan)
    layout = Layout(Work(900, mask), ranks, ring_size)
    for rank in range(ranks):
        rehearsal = Rehearsal(layout, rank, q, k, v)
        rows, heads = positions(rehearsal.schedule.tokens), rehearsal.heads.queries
        for whole, own in zip((out, lse), rehearsal.forward()[:2], strict=True):
            whole[:, rows, heads.start : heads.stop] = own.transpose(0, 1)
    Expected(q, k, v, visible).assert_matches(Results(out, lse))


def test_a_step_s_keys_travel_during_the_step_before_and_have_processors_left_to_them(monkeypatch):
    events = []

    def post(sends, receives):
        events.append("post")
        return lambda: events.append("wait")

    monkeypatch.setattr(
        passes, "forward", lambda *_, merges, for_gradients, spare_processors: events.append(spare_processors)
    )
    rehearsal = Rehearsal(Layout(Work(500, None), 5, 5), 4, *inputs(1, 500)[:3], spare_processors=6)
    replace(rehearsal.ring, traffic=Traffic(rehearsal.schedule, post)).forward(*rehearsal.inputs)
    assert events == ["post", 6, "wait", "post", 6, "wait", 0]


def peak_bytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("mask", [None, masks.causal(), masks.window(300, 300)], ids=["full", "causal", "window"])
def test_a_rank_s_memory_follows_its_shard_and_not_the_sequence(mask):
    """In both passes. The buffers are the real ones; only the messages that would fill them are left out."""
    shard = 128
    for ranks in (8, 32):
        q, k, v, *_ = inputs(1, ranks * shard, (2, 2), (64, 64))
        rehearsal = Rehearsal(Layout(Work(ranks * shard, mask), ranks, ranks), ranks // 2, q, k, v)
        ring = replace(rehearsal.ring, traffic=Traffic(rehearsal.schedule, lambda *_: lambda: None))
        own = rehearsal.inputs
        results = rehearsal.forward(for_gradients=True)
        assert 2 * own[0].nbytes < peak_bytes(partial(ring.forward, *own)) < 11 * own[0].nbytes
        assert peak_bytes(partial(ring.backward, *own, results, own[0])) < 25 * own[0].nbytes
