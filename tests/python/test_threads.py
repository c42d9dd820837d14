"""Threads that share one mask, each on a stream of its own where there are streams."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier

import pytest
import torch

from checks import assert_identical
from mixed_mask import mixed_mask
from spanattn import masks
from spanattn._runtime.streams import Handoff

THREADS = 4


@pytest.fixture(autouse=True)
def _frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def on_every_thread(device, function):
    """What `function(thread's number)` returns. All start together, so that they race to place and plan."""
    start = Barrier(THREADS)

    def run(number):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            start.wait()
            return function(number)

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(THREADS) as threads:
        results = list(threads.map(run, range(THREADS)))
    if device == "cuda":
        torch.cuda.synchronize()
    return results


def test_both_passes_agree_with_one_thread(target):
    tokens = 300 if target.backend == "portable" else 1000
    q, k, v = target.inputs(1, tokens, tokens)
    options, make_mask = {"dout": torch.randn_like(q), "deterministic": True}, mixed_mask(target.device, tokens)
    expected = target.run(q, k, v, make_mask(), **options)
    for _ in range(8):
        mask = make_mask().frozen()
        for results in on_every_thread(target.device, lambda _, mask=mask: target.run(q, k, v, mask, **options)):
            assert_identical(results, expected)


def test_more_shapes_than_the_mask_keeps_plans_for(native):
    def make_mask():
        return masks.spans([[0, 90], [40, 150]], [[20, 150], [0, 60]], [1, 0])

    q, k, v = native.inputs(1, 200, 200)
    lengths, mask = range(150, 200), make_mask()
    expected = [native.attention(q[:, :n], k, v, make_mask()) for n in lengths]
    for outs in on_every_thread(native.device, lambda _: [native.attention(q[:, :n], k, v, mask) for n in lengths]):
        assert_identical(outs, expected)


def test_a_call_keeps_its_plan_when_another_thread_stores_one(native):
    class Overtaken(dict):
        def __setitem__(self, key, handoff):
            """As if another thread's plan came next, and its stream had not written it yet."""
            super().__setitem__(key, Handoff([torch.zeros_like(handoff.tensors[0])], q.device))

    q, k, v = native.inputs(1, 300, 300)
    make_mask = mixed_mask(native.device, 300)
    mask = make_mask().frozen()
    mask._placement(q, k).plans = Overtaken()
    assert torch.equal(native.attention(q, k, v, mask), native.attention(q, k, v, make_mask()))
    assert mask._placement(q, k).plans


def test_each_thread_gets_its_own_error(native):
    q, k, v = native.inputs(1, 4, 4)

    def refuse(number):
        for _ in range(200):
            with pytest.raises(ValueError, match=f"^softcap is -{number + 1}"):
                native.attention(q, k, v, softcap=-1 - number)

    on_every_thread(native.device, refuse)
