"""The GPU back ends' backward kernels, on more work than one wave of blocks holds, and on a seeded sample of calls."""

import random
from itertools import accumulate
from unittest import mock

import pytest
import torch

import reference
import spanattn
from checks import Expected, assert_identical, assert_l2_close
from random_call import RandomCall
from spanattn import masks
from spanattn._ops.gradients import RECORDED_RESULTS
from spanattn._runtime import passes
from spanattn.masks import _lenient
from test_gpu_forward import HEAD_SIZES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:spanattn falls back")]

CASES_A_SEED = 25


@pytest.mark.parametrize("seed", range(60))
def test_a_seeded_sample_of_calls(gpu, seed):
    rng = random.Random(seed)
    for _ in range(CASES_A_SEED):
        RandomCall(gpu, rng).check()


@HEAD_SIZES
@pytest.mark.parametrize("key_heads", [24, 6])
@pytest.mark.parametrize("is_causal", [False, True])
def test_several_waves(gpu, size, value_size, key_heads, is_causal):
    q, k, v = gpu.inputs(2, 1100, 1500, 24, key_heads, size, value_size, torch.bfloat16)
    gpu.check(q, k, v, *((masks.causal(), reference.causal(1100, 1500)) if is_causal else ()))


@HEAD_SIZES
def test_grouped_heads_that_sweep_down_and_up(gpu, size, value_size):
    q, k, v = gpu.inputs(1, 2100, 2300, 27, 9, size, value_size, torch.bfloat16)
    gpu.check(q, k, v, masks.causal(), reference.causal(2100, 2300))


@pytest.mark.parametrize(("size", "options"), [(128, {}), (192, {}), (64, {"softcap": 30.0})])
def test_float16_probabilities_that_would_be_subnormal(gpu, size, options):
    gpu.check(*gpu.inputs(1, 256, 200_000, 1, 1, size, min(size, 128), torch.float16), **options)


def test_the_gradient_of_lse(gpu):
    q, k, v = gpu.inputs(2, 300, 200, 80, 2, 128)
    dout, dlse = torch.randn_like(q), torch.randn(2, 80, 300, device="cuda").transpose(1, 2)
    results = gpu.run(q, k, v, masks.causal(), dout=dout, dlse=dlse)
    Expected(q, k, v, reference.causal(300, 200), dout, dlse).assert_matches(results)


def test_dk_and_dv_repeat_bit_for_bit(gpu):
    q, k, v = gpu.inputs(1, 4096, 4096, 8, 2, 128, dtype=torch.bfloat16)
    dout = torch.randn_like(q)
    first = gpu.run(q, k, v, masks.causal(), dout=dout)
    for _ in range(20):
        assert_identical(gpu.run(q, k, v, masks.causal(), dout=dout)[3:], first[3:])


@pytest.mark.parametrize(
    ("size", "value_size", "repeats"), [(128, 128, 100), (64, 64, 10), (80, 80, 10), (192, 128, 10), (256, 256, 10)]
)
@pytest.mark.parametrize("kind", ["full", "causal", "window", "blocks", "packed", "softcap"])
def test_deterministic_dq_repeats_bit_for_bit(gpu, size, value_size, repeats, kind):
    q, k, v = gpu.inputs(1, 4096, 5000, 8, 2, size, value_size, torch.bfloat16)
    mask = {
        "causal": masks.causal(),
        "window": masks.window(700, 90),
        "blocks": masks.blocks(torch.rand(8, 32, 40, device="cuda") < 0.2),
        "packed": _lenient.packed([0, 900, 900, 1000, 4090], [7, 2000, 2050, 2050, 5000]),
    }.get(kind)
    options = {"dout": gpu.randn(1, 4096, 8, value_size), "softcap": 9.0 * (kind == "softcap")}
    first = gpu.run(q, k, v, mask, deterministic=True, **options)
    unordered = gpu.run(q, k, v, mask, **options)  # which cuts and orders its sums otherwise
    for name in ("out", "dq", "dk", "dv"):
        assert_l2_close(getattr(first, name), getattr(unordered, name).double(), q.dtype, name)
    for _ in range(repeats):
        assert_identical(gpu.run(q, k, v, mask, deterministic=True, **options), first)


@HEAD_SIZES
@pytest.mark.parametrize("kind", ["causal", "blocks"])
def test_what_a_row_saves_does_not_depend_on_which_job_follows_it(gpu, size, value_size, kind):
    """Alone, each job is its block's last. A saved number's last bit seldom shows in the gradients of one call."""
    q, k, v = (x.requires_grad_() for x in gpu.inputs(40, 500, 500, 4, 4, size, value_size, torch.bfloat16))
    q = 4 * q  # the sums of unit-normal scores' rounded weights are mostly exact
    mask = masks.causal() if kind == "causal" else masks.blocks(torch.ones(4, 4, dtype=torch.bool).tril())
    alone, among = (gpu.attention(q[:n], k[:n], v[:n], mask, deterministic=True) for n in (1, 40))
    saved = [[tensor[0] for tensor in out.grad_fn.saved_tensors[:RECORDED_RESULTS]] for out in (alone, among)]
    assert_identical(*saved)


@HEAD_SIZES
@pytest.mark.parametrize("adds", [False, True])
def test_an_additive_mask_of_a_few_open_and_hidden_tiles(gpu, size, value_size, adds):
    """The device chooses the lean kernel if the mask only hides."""
    q, k, v = gpu.inputs(2, 700, 900, 4, 2, size, value_size, torch.bfloat16)
    visible = reference.padded([700, 500], [900, 300], 700, 900, reference.window(400, 0))
    added = torch.zeros(2, 1, 700, 900, device="cuda")
    added[:, :, 300:350, 250:400] = adds * torch.randn(50, 150)
    mask = masks.dense(added.masked_fill(~visible.cuda(), -torch.inf))
    for gain in (1, 3000):  # the larger needs the saved peaks
        gpu.check(q * gain, k, v, mask, visible, plain_options={"bias": added}, unit_normal=gain == 1)


@HEAD_SIZES
def test_the_gradient_of_a_bias(gpu, size, value_size):
    q, k, v = gpu.inputs(2, 200, 300, 4, 2, size, value_size)
    dout, bias = gpu.randn(2, 200, 4, value_size), gpu.randn(4, 200, 300).requires_grad_()
    out = gpu.attention(q, k, v, masks.causal(), bias=bias, softcap=5.0)
    wide = [x.double() for x in (q, k, v, bias)]
    exact, _ = reference.attention(*wide[:3], reference.causal(200, 300), bias=wide[3], softcap=5.0)
    gradients = torch.autograd.grad(out, bias, dout) + torch.autograd.grad(exact, wide[3], dout.double())
    assert_l2_close(*gradients, q.dtype, "dbias")


def test_it_adds_one_float32_dq_and_a_few_numbers_a_row_however_short_the_sequences(gpu):
    q, k, v = (x.requires_grad_() for x in gpu.inputs(None, 4 * 12288, 4 * 12288, 16, size=128))
    out = gpu.attention(q, k, v, masks.packed(list(accumulate([4] * 12288, initial=0))))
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


def test_a_tensor_past_two_to_the_31_elements(gpu):
    tokens, seen = 2_097_153, 512
    x = torch.randn(tokens, 16, 64, device="cuda", dtype=torch.float16)
    dout, leaves = x.roll(1, 2), [x.detach().requires_grad_() for _ in range(3)]
    gradients = torch.autograd.grad(gpu.attention(*leaves, masks.window(seen - 1, 0), scale=0.02), leaves, dout)
    keys = x[-(seen + 200) :]
    expected = Expected(
        x[-200:], keys, keys, reference.window(seen - 1, 0)(200, len(keys)), dout[-200:], scale=0.02
    ).exact
    for name, got, exact in zip(("dq", "dk", "dv"), gradients, expected[2:], strict=True):
        assert_l2_close(got[-200:], exact[-200:], torch.float16, name)


def test_a_forced_back_end_computes_the_gradients_too(gpu):
    explanation = spanattn.explain(*gpu.inputs(1, 8, 8, size=256), deterministic=True, backend=gpu.backend)
    assert explanation.backward_backend == gpu.backend


def test_an_ordered_sum_over_a_broadcast_bias_falls_back(gpu):
    q, k, v = gpu.inputs(2, 40, 50)
    bias = gpu.randn(50).requires_grad_()
    out = gpu.attention(q, k, v, bias=bias, deterministic=True)
    with mock.patch.object(passes, "_warned", set()), pytest.warns(match="gradient of a broadcast bias"):
        first, second = (torch.autograd.grad(out, bias, q, retain_graph=True) for _ in range(2))
    assert_identical(second, first)
