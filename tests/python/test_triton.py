"""What only `triton` has: its plans and its table. test_triton_interpreted.py runs these where there is no GPU."""

import random
from unittest import mock

import pytest
import torch

import reference
import spanattn
from checks import Expected, assert_identical, assert_l2_close
from random_call import RandomCall
from spanattn import masks
from spanattn._runtime import choice, triton_calls
from spanattn._runtime.architectures import why_no_triton

pytestmark = pytest.mark.skipif(
    all(why_no_triton(torch.device(name)) for name in ["cpu", *["cuda"] * torch.cuda.is_available()]),
    reason="needs Triton and a GPU, or TRITON_INTERPRET=1",
)


@pytest.fixture
def launches(monkeypatch):
    from spanattn.triton import _launch

    recorded, run = [], _launch.run
    monkeypatch.setattr(_launch, "run", lambda launch, device: (recorded.append(launch), run(launch, device)))
    return recorded


@pytest.mark.parametrize("seed", range(12))
def test_a_seeded_sample_of_calls(triton, seed):
    RandomCall(triton, random.Random(seed)).check()


@pytest.mark.parametrize("architecture", ["sm_90", "gfx1100"])
def test_oblong_and_narrow_tiles(triton, monkeypatch, architecture):
    """The interpreter's own are squares of 128."""
    if triton.device != "cpu":
        pytest.skip("a GPU has such tiles in every test")
    monkeypatch.setattr(triton_calls, "architecture_of", lambda _: architecture)
    cuts, cells = [0, 37, 150], torch.rand(150, 150) < 0.7
    mask, inside = masks.packed(cuts) & masks.window(70, 3), reference.packed(cuts, cuts, 150, 150)
    visible = reference.packed(cuts, cuts, 150, 150, reference.window(70, 3))
    q, k, v = triton.inputs(1, 150, 150, heads=1, size=72)
    triton.check(q, k, v, mask, visible, inside=inside)
    triton.check(q, k, v, mask & masks.dense(cells), visible & cells, inside=inside)


def test_both_passes_find_the_same_huge_float32_scores(triton, monkeypatch):
    """NVIDIA's are sums of six products, whose order changes the last bit of a few."""
    if triton.device == "cpu":
        monkeypatch.setattr(triton_calls, "architecture_of", lambda _: "sm_90")
    q, k, v = triton.inputs(1, 4096, 2, heads=1, size=64, dtype=torch.float32)
    options = {"dout": torch.randn_like(q), "scale": 1e7}
    assert_l2_close(triton.run(q, k, v, **options).dv, Expected(q, k, v, **options).exact.dv, q.dtype, "dv")


@pytest.mark.parametrize("block", [(128, 128), (64, 32), (48, 20)], ids=str)
def test_the_lists_hold_just_the_visible_tiles(triton, launches, block):
    tokens = 768
    keep = torch.rand(-(-tokens // block[0]), -(-tokens // block[1])) < 0.7
    keep[len(keep) // 2 :, : keep.shape[1] // 3] = False
    visible = (reference.blocks(keep, *block, tokens, tokens) & reference.causal(tokens, tokens)).view(tokens, tokens)
    triton.attention(*triton.inputs(1, tokens, tokens, heads=1), masks.blocks(keep, block) & masks.causal())
    launch = launches[-1]
    tiles = visible.view(-1, launch.config.own, tokens // launch.config.other, launch.config.other).transpose(1, 2)
    for row, (full, partial, *listed) in zip(tiles, launch.arguments[1].pattern.lists[:, 0].tolist(), strict=True):
        assert listed[:full] == row.all((1, 2)).nonzero().flatten().tolist()
        assert sorted(listed[: full + partial]) == row.any((1, 2)).nonzero().flatten().tolist()


def test_a_large_pattern_is_drawn_in_pieces_and_run_in_slabs(triton, launches):
    cuts, cells = [0, 70, 70, 290], torch.rand(300, 300) < 0.5
    mask, inside = masks.packed(cuts) & masks.dense(triton.tensor(cells)), reference.packed(cuts, cuts, 300, 300)
    with mock.patch("spanattn.triton._pattern._CELLS_A_PIECE", 1):
        triton.check(*triton.inputs(1, 300, 300, heads=1), mask, inside & cells, inside=inside)
    launches.clear()
    with mock.patch("spanattn.triton._plan._MOST_PLAN_BYTES", 1):
        triton.check(*triton.inputs(1, 300, 300, heads=1), mask, inside & cells, inside=inside)
    assert sum(launch.kernel.__name__ == "forward_kernel" for launch in launches) >= 3


@pytest.mark.parametrize("kind", ["key_row", "window", "spans", "spans_or_blocks"])
def test_a_large_pattern_is_drawn_only_within_reach(triton, launches, monkeypatch, kind):
    monkeypatch.setattr("spanattn.triton._plan._MOST_PLAN_BYTES", 1)
    monkeypatch.setattr("spanattn.triton._plan._STRETCH_TOKENS", 128)
    sizes, cuts, row = (600, 630), ([0, 140, 140, 270, 400, 500], [0, 130, 150, 290, 500, 620]), torch.rand(630) < 0.7
    spans = [[0, 100], [130, 250], [520, 600]], [[530, 630], [270, 375], [3, 90]], [0, 1, 2]
    keep, padding = torch.eye(5, dtype=torch.bool).roll(3, 1), masks.dense(triton.tensor(row))
    mask, visible = {
        "key_row": (masks.packed(*cuts) & padding, reference.packed(*cuts, *sizes) & row),
        "window": (masks.window(40, 9) & padding, reference.window(40, 9)(*sizes) & row),
        "spans": (masks.spans(*spans), reference.spans(*spans, *sizes)),
        "spans_or_blocks": (
            masks.spans(*spans) | masks.blocks(keep),
            reference.spans(*spans, *sizes) | reference.blocks(keep, 128, 128, *sizes),
        ),
    }[kind]
    triton.check(*triton.inputs(1, *sizes, heads=1), mask, visible)
    plans = [launch.arguments[0] for launch in launches if launch.kernel.__name__ == "lists_kernel"]
    if kind != "spans_or_blocks":  # nothing bounds a map
        assert sum(32 * plan.pattern.bits.own for plan in plans) < 0.6 * 630 * len(plans)


def test_a_frozen_mask_is_planned_once(triton, launches):
    q, k, v = triton.inputs(1, 200, 200, heads=1)
    mask = masks.blocks(triton.tensor([[True, False], [True, True]])).frozen()
    assert_identical(*([triton.attention(q, k, v, mask)] for _ in range(2)))
    assert [launch.kernel.__name__ for launch in launches] == ["lists_kernel", "forward_kernel", "forward_kernel"]


def test_a_head_size_that_no_native_kernel_differentiates(triton):
    size = 250 if triton.dtype == torch.float32 else 300
    triton.check(*triton.inputs(1, 40, 50, 1, 1, size, 7), masks.causal(), reference.causal(40, 50))


@pytest.mark.parametrize("sizes", [(32, 16), (16, 64), (64, 32), (128, 16), (20, 200)], ids=str)
def test_keys_and_values_of_different_widths(triton, sizes):
    triton.check(*triton.inputs(1, 200, 300, 1, 1, *sizes), masks.causal(), reference.causal(200, 300))


def test_it_does_not_read_another_back_ends_lse_parts(triton):
    """As on a GPU whose native kernels have only the forward pass of a head size."""
    q, k, v = (tensor.requires_grad_() for tensor in triton.inputs(1, 40, 50, heads=1))
    dout = torch.randn_like(q)
    expected = torch.autograd.grad(triton.attention(q, k, v), (q, k, v), dout)
    choose = choice.choose

    def with_triton_backwards(call, struct, for_gradients):
        struct.backend = spanattn._runtime.abi.BACKEND_IDS["triton" if struct.gradients else "portable"]
        return choose(call, struct, for_gradients)

    with mock.patch.object(choice, "choose", with_triton_backwards):
        assert_identical(torch.autograd.grad(spanattn.attention(q, k, v), (q, k, v), dout), expected)


def test_the_tokens_that_an_audit_marks_are_nan(triton):
    """On the host a bad value is refused, so this marks them itself."""
    q, k, v = triton.inputs(2, 40, 40, heads=1)
    spoiled, dout = [triton.tensor([[False], [True]]).expand(2, 40)] * 2, torch.randn_like(q)
    clean = triton.run(q, k, v, dout=dout)
    with mock.patch.object(triton_calls, "_audited", lambda problem, _: problem._replace(spoiled=spoiled)):
        results = triton.run(q, k, v, dout=dout)
    assert_identical([tensor[0] for tensor in results], [tensor[0] for tensor in clean])
    assert all(tensor[1].isnan().all() for tensor in results)
