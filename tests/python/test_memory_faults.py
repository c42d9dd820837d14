"""A call keeps inside its own memory, whatever its mask holds, and a failed allocation leaves nothing broken."""

import random
from itertools import count

import pytest
import torch

from checks import Expected, assert_identical, differentiate
from memory import allocations_through, among_nan, fenced_allocations
from mixed_mask import mixed_mask
from random_call import HEAD_SIZES, RandomCall
from spanattn import masks


@pytest.mark.parametrize("seed", range(100, 103))
def test_random_calls_write_nothing_but_their_own_tensors(native, seed):
    rng = random.Random(seed)
    for _ in range(4):
        with fenced_allocations():
            RandomCall(native, rng).check()


def garbage(device, dtype, *shape):
    """Mostly near the token axis, so that something stays visible; otherwise any integer, or an extreme one."""
    limits, choice = torch.iinfo(dtype), torch.rand(shape)
    values = torch.randint(-50, 750, shape, dtype=dtype)
    values = torch.where(choice < 0.12, torch.randint(limits.min, limits.max, shape, dtype=dtype), values)
    return values.masked_fill(choice < 0.06, limits.max).masked_fill(choice < 0.03, limits.min).to(device)


@pytest.mark.gpu
@pytest.mark.usefixtures("unaudited")
@pytest.mark.timeout(60, method="thread")  # no signal interrupts a wait for the device
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("layout", ["packed", "padded", "none"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_garbage_lengths_and_spans_are_clamped_in_both_passes(gpu, dtype, layout, deterministic):
    def values(*shape):
        return garbage(gpu.device, dtype, *shape)

    def offsets():
        """Most of them rise, since the first that is too large ends every later sequence."""
        rising = torch.arange(0, 720, 80, dtype=dtype, device=gpu.device)
        return torch.where(torch.rand(9, device=gpu.device) < 0.3, values(9), rising)

    for n, sizes in enumerate(HEAD_SIZES):
        mask = masks.spans(values(60, 2), values(60, 2), values(60)) | masks.window(3, 3)
        if layout != "none":
            lengths = masks.packed(offsets(), offsets()) if layout == "packed" else masks.padded(values(3), values(3))
            mask = lengths & (mask if n % 2 else masks.causal())
        batch = 3 if layout == "padded" else 1
        q, k, v = map(among_nan, gpu.inputs(batch, 700, 650, 4, 2, *sizes))
        dout = among_nan(gpu.randn(batch, 700, 4, sizes[1]))
        with fenced_allocations():
            results = gpu.run(q, k, v, mask, dout=dout, deterministic=deterministic)
        Expected(q, k, v, mask.to_dense(700, 650), dout).assert_matches(results, unit_normal=False)


def test_the_next_call_works_whichever_allocation_failed(target):
    q, k, v = target.inputs(1, 300, 300)
    dout, make_mask = torch.randn_like(q), mixed_mask(target.device, 300)

    def both_passes(mask):
        return differentiate(
            lambda *qkv: target.attention(*qkv, mask, return_lse=True, deterministic=True), q, k, v, dout
        )

    def failing_after(successes):
        made = count()

        def allocate(tensor):
            if next(made) == successes:
                raise torch.OutOfMemoryError
            return tensor

        return allocations_through(allocate)

    expected = both_passes(make_mask())
    for successes in count():
        mask = make_mask()
        try:
            with failing_after(successes):
                both_passes(mask)
            break
        except torch.OutOfMemoryError:
            assert_identical(both_passes(mask), expected)
    assert successes >= 3
