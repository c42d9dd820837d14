"""At ten times the length, time grows no faster than the visible cells, and memory no faster than the tokens."""

import time

import pytest
import torch

from checks import differentiate
from memory import peak_bytes
from spanattn import masks

pytestmark = [pytest.mark.stress, pytest.mark.alone]

USUAL_TOKENS = {"cuda": 32_768, "cpu": 2048}
# A long call runs at a lower clock and misses more caches. Work that grew with the square would be 10 times over.
TIME_ALLOWANCE = 1.5
MEMORY_ALLOWANCE = 1.05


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
    while clock() - began < 0.05 or not calls:  # another thread's time is counted only at the scheduler's ticks
        function()
        wait()
        calls += 1
    return (clock() - began) / calls


def costs(target, name, tokens):
    """Seconds for a cell and bytes for a token, of planning and both passes."""
    heads = 1 if name in ("none", "causal") or target.device == "cpu" else 8
    q, k, v = target.inputs(1, tokens, tokens, heads, size=128 if target.device == "cuda" else 32)
    make_mask, cells = geometry(name, tokens, USUAL_TOKENS[target.device] // 16, target.device)

    def call():
        differentiate(lambda *qkv: target.attention(*qkv, make_mask(), return_lse=True), q, k, v, q)

    peak = peak_bytes(target.device, call)
    times = [seconds(target.device, call)]
    while len(times) < 5 and sum(times) < 0.3:
        times.append(seconds(target.device, call))
    return min(times) / cells, peak / tokens


def assert_grows_in_proportion(target, name):
    usual, long = (costs(target, name, factor * USUAL_TOKENS[target.device]) for factor in (1, 10))
    print(f"{target} {name}: time for a cell x {long[0] / usual[0]:.2f}, memory for a token x {long[1] / usual[1]:.2f}")
    assert long[0] <= TIME_ALLOWANCE * usual[0]
    assert long[1] <= MEMORY_ALLOWANCE * usual[1]


@pytest.mark.parametrize("name", ["none", "causal", "window", "packed", "spans", "blocks", "key_row", "tall_spans"])
def test_kernels(native, name):
    assert_grows_in_proportion(native, name)


def test_portable(portable):
    """On a GPU it skips only what bands hide."""
    assert_grows_in_proportion(portable, "window")
