"""The Hopper backward kernel, on more work than one wave of blocks holds, and on a seeded sample of calls."""

import random
from itertools import accumulate

import pytest
import torch

import reference
import spanattn
from checks import FEWEST_FOR_L2, Expected, Target, assert_identical, assert_l2_close
from spanattn import masks

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:spanattn falls back")]

SM90 = Target("cuda", "sm90")
CASES_A_SEED = 25


def random_case(rng):
    """(batch, queries, keys, heads), a mask, its plain form, and the plain form of its sequences alone."""
    queries, keys, heads = rng.randint(1, 500), rng.randint(1, 500), rng.choice([2, 4, 6])
    left, right = rng.choice([None, rng.randint(0, 300)]), rng.choice([None, 0, rng.randint(-20, 100)])
    rule, band = reference.window(left, right), masks.window(left, right)
    if rng.random() < 0.5:
        batch, count = 1, rng.randint(2, 6)
        bounds = [sorted(rng.randint(0, tokens) for _ in range(count)) for tokens in (queries, keys)]
        layout, plain = masks.packed(*map(SM90.tensor, bounds)), reference.packed
    else:
        batch = rng.randint(1, 3)
        bounds = [[rng.choice([tokens, rng.randint(0, tokens)]) for _ in range(batch)] for tokens in (queries, keys)]
        layout, plain = masks.padded(*bounds), reference.padded
    mask, visible = layout & band, plain(*bounds, queries, keys, rule)
    if rng.random() < 0.3:
        size = rng.choice([(128, 128), (64, 64), (48, 20)])
        keep = torch.rand(heads, -(-queries // size[0]), -(-keys // size[1])) < 0.6
        mask, visible = mask & masks.blocks(keep.cuda(), size), visible & reference.blocks(keep, *size, queries, keys)
    if rng.random() < 0.3:
        kinds = [rng.randint(0, 3) for _ in range(rng.choice([3, 40]))]
        ranges = [[sorted(rng.randint(0, tokens) for _ in range(2)) for _ in kinds] for tokens in (queries, keys)]
        mask, visible = mask & masks.spans(*ranges, kinds), visible & reference.spans(*ranges, kinds, queries, keys)
    return (batch, queries, keys, heads), mask, visible, plain(*bounds, queries, keys)


@pytest.mark.parametrize("seed", range(40))
def test_a_seeded_sample_of_calls(seed):
    rng = random.Random(seed)
    for _ in range(CASES_A_SEED):
        (batch, queries, keys, heads), mask, visible, inside = random_case(rng)
        size, value_size = rng.choice([(64, 64), (128, 128), (128, 128), (40, 96), (20, 12)])
        dtype = rng.choice([torch.bfloat16, torch.float16])
        q, k, v = SM90.inputs(batch, queries, keys, heads, rng.choice([1, 2, heads]), size, value_size, dtype)
        # The rounding of `out` moves all of a row's dq together, so rows are the samples; a lone key gives no dq.
        rows = (visible.expand(batch, heads, queries, keys).sum(-1) > 1).sum()
        SM90.check(q * rng.choice([1, 4]), k, v, mask, visible, inside=inside, is_tiny=rows < FEWEST_FOR_L2)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("key_heads", [24, 6])
@pytest.mark.parametrize("is_causal", [False, True])
def test_several_waves(size, key_heads, is_causal):
    q, k, v = SM90.inputs(2, 1100, 1500, 24, key_heads, size, dtype=torch.bfloat16)
    SM90.check(q, k, v, *((masks.causal(), reference.causal(1100, 1500)) if is_causal else ()))


def test_the_gradient_of_lse():
    q, k, v = SM90.inputs(2, 300, 200, 4, 2, 128)
    dout, dlse = torch.randn_like(q), torch.randn(2, 4, 300, device="cuda").transpose(1, 2)
    results = SM90.run(q, k, v, masks.causal(), dout=dout, dlse=dlse)
    Expected(q, k, v, reference.causal(300, 200), dout, dlse).assert_matches(results)


def test_dk_and_dv_repeat_bit_for_bit():
    q, k, v = SM90.inputs(1, 4096, 4096, 8, 2, 128, dtype=torch.bfloat16)
    dout = torch.randn_like(q)
    first = SM90.run(q, k, v, masks.causal(), dout=dout)
    for _ in range(20):
        assert_identical(SM90.run(q, k, v, masks.causal(), dout=dout)[3:], first[3:])


def test_it_adds_one_float32_dq_and_a_few_numbers_a_row_however_short_the_sequences():
    q, k, v = (x.requires_grad_() for x in SM90.inputs(None, 4 * 12288, 4 * 12288, 16, size=128))
    out = SM90.attention(q, k, v, masks.packed(list(accumulate([4] * 12288, initial=0))))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    gradients = torch.autograd.grad(out, (q, k, v), out.detach())
    plan_and_rounding = 4 << 20
    assert (
        torch.cuda.max_memory_allocated() - before
        <= 3 * q.nbytes + 4 * q.numel() + 16 * q[..., 0].numel() + plan_and_rounding
    )
    expected = Expected(q[-4:], k[-4:], v[-4:], None, out.detach()[-4:]).exact
    assert_l2_close(gradients[0][-4:], expected.dq, q.dtype, "dq")


def test_a_tensor_past_two_to_the_31_elements():
    tokens, seen = 2_097_153, 512
    x = torch.randn(tokens, 16, 64, device="cuda", dtype=torch.float16)
    dout, leaves = x.roll(1, 2), [x.detach().requires_grad_() for _ in range(3)]
    gradients = torch.autograd.grad(SM90.attention(*leaves, masks.window(seen - 1, 0), scale=0.02), leaves, dout)
    keys = x[-(seen + 200) :]
    expected = Expected(
        x[-200:], keys, keys, reference.window(seen - 1, 0)(200, len(keys)), dout[-200:], scale=0.02
    ).exact
    for name, got, exact in zip(("dq", "dk", "dv"), gradients, expected[2:], strict=True):
        assert_l2_close(got[-200:], exact[-200:], torch.float16, name)


@pytest.mark.parametrize(
    ("size", "deterministic", "reason"),
    [(128, False, "fastest"), (192, False, "head size 192"), (64, True, "deterministic")],
)
def test_explain_says_where_gradients_come_from(size, deterministic, reason):
    explanation = spanattn.explain(*SM90.inputs(1, 8, 8, size=size), deterministic=deterministic)
    assert explanation.backward_backend == ("sm90" if reason == "fastest" else "portable")
    assert reason in explanation.backward_reason
