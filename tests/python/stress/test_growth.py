"""At ten times the length, time grows no faster than the visible cells, and memory no faster than the tokens."""

import statistics
import time

import pytest
import torch

from checks import differentiate
from memory import peak_bytes
from spanattn import masks
from thread_count import threads

pytestmark = [pytest.mark.stress, pytest.mark.alone]

USUAL_TOKENS = {"cuda": 32_768, "cpu": 2048}
# A long call runs at a lower clock and misses more caches. Work that grew with the square would be 10 times over.
TIME_ALLOWANCE = 1.5
MEMORY_ALLOWANCE = 1.05
TURNS = 5


@pytest.fixture(autouse=True)
def one_thread():
    """On two threads, the process's time varies almost twofold between equal calls."""
    with threads(1):
        yield


def geometry(name, tokens, reach, device):
    """A function that makes the mask, and its visible cells. A sparse one shows a query about `reach` keys."""
    bounds = torch.arange(0, tokens + 1, reach, device=device)
    ranges = torch.stack([bounds[:-1], bounds[1:]], 1)
    group = torch.arange(tokens // 128, device=device) // (reach // 128)
    keep = group[:, None] == group
    even_keys = torch.arange(tokens, device=device) % 2 == 0
    columns = torch.arange(0, tokens, 128, device=device)
    stripes = (
        torch.tensor([0, tokens], device=device).repeat(len(columns), 1),
        torch.stack([columns, columns + 64], 1),
    )
    return {
        "none": (lambda: None, tokens**2),
        "causal": (masks.causal, tokens * (tokens + 1) // 2),
        "window": (lambda: masks.window(reach - 1, 0), tokens * reach - reach * (reach - 1) // 2),
        "packed": (lambda: masks.packed(bounds) & masks.causal(), tokens * (reach + 1) // 2),
        "spans": (lambda: masks.spans(ranges, ranges.flip(0)), tokens * reach),
        "blocks": (lambda: masks.blocks(keep), tokens * reach),
        "key_row": (lambda: masks.packed(bounds) & masks.dense(even_keys), tokens * reach // 2),
        "tall_spans": (lambda: masks.packed(bounds) & masks.spans(*stripes), tokens * reach // 2),
    }[name]


def seconds(device, function):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    clock = time.perf_counter if device == "cuda" else time.process_time
    wait()
    began, calls = clock(), 0
    while clock() - began < 0.05 or not calls:
        function()
        wait()
        calls += 1
    return (clock() - began) / calls


def costs(target, name, tokens):
    """Of planning and both passes: a function that measures the seconds for a cell, and the bytes for a token."""
    heads = 1 if name in ("none", "causal") or target.device == "cpu" else 8
    q, k, v = target.inputs(1, tokens, tokens, heads, size=128 if target.device == "cuda" else 32)
    make_mask, cells = geometry(name, tokens, USUAL_TOKENS[target.device] // 16, target.device)

    def call():
        differentiate(lambda *qkv: target.attention(*qkv, make_mask(), return_lse=True), q, k, v, q)

    return lambda: seconds(target.device, call) / cells, peak_bytes(target.device, call) / tokens


def assert_grows_in_proportion(target, name):
    tokens = USUAL_TOKENS[target.device]
    (time_usual, usual_bytes), (time_long, long_bytes) = (costs(target, name, n) for n in (tokens, 10 * tokens))
    # The lengths take turns, because a shared host's speed drifts.
    growth = statistics.median(time_long() / time_usual() for _ in range(TURNS))
    print(f"{target} {name}: time for a cell x {growth:.2f}, memory for a token x {long_bytes / usual_bytes:.2f}")
    assert growth <= TIME_ALLOWANCE
    assert long_bytes <= MEMORY_ALLOWANCE * usual_bytes


@pytest.mark.parametrize("name", ["none", "causal", "window", "packed", "spans", "blocks", "key_row", "tall_spans"])
def test_kernels(native, name):
    assert_grows_in_proportion(native, name)


def test_portable(portable):
    """On a GPU it skips only what bands hide."""
    assert_grows_in_proportion(portable, "window")
