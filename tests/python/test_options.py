"""The keywords of `attention`, but for dropout."""

import math
from functools import reduce
from operator import or_

import pytest
import torch

import reference
import spanattn
from checks import assert_identical, assert_l2_close, with_nan
from spanattn import masks
from spanattn.masks import _lenient

pytestmark = pytest.mark.each_cpu_level


def alibi_distance(q_len, k_len):
    return reference.offset(q_len, k_len).abs().double()


def gradients_of(function, tensors, dout, dlse):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out, lse = function(*leaves)
    return torch.autograd.grad((out, lse), leaves, (dout.to(out.dtype), dlse.to(lse.dtype)))


@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-30, 0.7])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_scale(target, scale, dtype):
    q, k, v = target.inputs(1, 140, 200, dtype=dtype)
    # float16 cannot hold the gradients under a tiny scale.
    target.check(q, k, v, masks.causal(), reference.causal(140, 200), scale=scale, gradients=scale != 1e-30)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_output(target, dtype):
    q, k, v = target.inputs(2, 140, 200, value_size=40, dtype=dtype)
    visible = reference.causal(140, 200)
    results = target.check(q, k, v, masks.causal(), visible, plain_options={}, out_dtype=torch.float32)
    assert (results.out.dtype, results.dq.dtype) == (torch.float32, dtype)
    assert not torch.equal(results.out, results.out.to(dtype).float())


@pytest.mark.parametrize("softcap", [0.5, 30.0])
def test_softcap_comes_before_the_bias(target, softcap):
    q, k, v = target.inputs(2, 140, 150)
    bias = target.randn(140, 150)
    target.check(q, k, v, masks.causal(), reference.causal(140, 150), softcap=softcap, scale=0.7, bias=bias)


@pytest.mark.parametrize("softcap", [1e-6, 64.0, 65.0, 1e6, 1e30])
@pytest.mark.parametrize("scale", [1e-3, 2.0])
def test_any_softcap_keeps_small_and_large_scores_exact(target, softcap, scale):
    target.check(*target.inputs(1, 300, 400), softcap=softcap, scale=scale, unit_normal=False)


@pytest.mark.parametrize("softcap", [50.0, 64.0, 100.0])
def test_a_softcap_keeps_the_lse_of_a_lone_key_exact(target, softcap):
    """No other key averages its score's error away."""
    target.check(*target.inputs(4, 5000, 1, heads=4), softcap=softcap, scale=0.03, gradients=False)


def test_a_softcap_keeps_nan_and_caps_infinity(target):
    q, k, v = target.inputs(1, 200, 200, heads=1)
    q[0, :2], k[..., 0] = 0, 1
    q[0, :2, 0, 0] = target.tensor([math.nan, math.inf])
    out, lse = target.run(q, k, v, softcap=30.0)[:2]
    assert out[0, 0].isnan().all()
    assert lse[0, 1].item() == pytest.approx(30 + math.log(200), rel=3e-5)


@pytest.mark.parametrize(
    "shape", [(300,), (140, 1), (140, 300), (4, 1, 300), (2, 1, 140, 300), (2, 4, 140, 300)], ids=str
)
@pytest.mark.parametrize("as_mask", [False, True])
def test_bias_and_additive_mask_have_gradients(target, shape, as_mask):
    q, k, v = target.inputs(2, 140, 300, heads=4, key_heads=2)
    bias, dout, dlse = target.randn(*shape), target.randn(2, 140, 4, 32), target.randn(2, 140, 4)
    # Far enough apart to be two runs of keys.
    ranges = ([[0, 140], [0, 140]], [[0, 30], [200, 290]])
    mask, visible = masks.spans(*ranges), reference.spans(*ranges, None, 140, 300)

    def ours(bias):
        if as_mask:
            return target.attention(q, k, v, masks.dense(visible) & masks.dense(bias), return_lse=True)
        return target.attention(q, k, v, mask, bias=bias, return_lse=True)

    def plain(bias):
        return reference.attention(q.double(), k.double(), v.double(), visible, bias=bias)

    (got,), (exact,) = gradients_of(ours, [bias], dout, dlse), gradients_of(plain, [bias.double()], dout, dlse)
    assert (got.shape, got.dtype) == (bias.shape, bias.dtype)
    assert_l2_close(got, exact, target.dtype, "dbias")


def test_a_bias_of_minus_infinity_hides_cells(target):
    visible = reference.causal(30, 20)
    bias = target.tensor(torch.zeros(30, 20).masked_fill(~visible, -math.inf))
    target.check(*target.inputs(1, 30, 20), None, visible, bias=bias, plain_options={})


@pytest.mark.parametrize("shape", [(4,), (3, 4)], ids=str)
def test_alibi_in_padded_rows(target, shape):
    layout, slopes = ([140, 20, 77], [150, 99, 30], 140, 150), target.tensor(torch.rand(shape) / 8)
    bias = -slopes.cpu().view(-1, 4, 1, 1) * reference.padded(*layout, alibi_distance)
    q, k, v = target.inputs(3, 140, 150, heads=4, key_heads=2)
    inside, mask = reference.padded(*layout), masks.padded(*layout[:2])
    target.check(q, k, v, mask, inside, inside=inside, alibi_slopes=slopes, plain_options={"bias": bias})


@pytest.mark.parametrize("shape", [(4,), (3, 4)], ids=str)
def test_alibi_in_packed_sequences(target, shape):
    layout, slopes = ([0, 40, 45, 200], [2, 70, 170, 190], 210, 200), target.tensor(torch.rand(shape) / 8)
    by_query = slopes.cpu().expand(3, 4).repeat_interleave(torch.tensor([40, 5, 165]), 0)
    bias = -by_query.T[:, :, None] * reference.packed(*layout, alibi_distance)
    q, k, v = target.inputs(None, 210, 200, heads=4, key_heads=2)
    inside, mask = reference.packed(*layout), _lenient.packed(*layout[:2])
    target.check(q, k, v, mask, inside, inside=inside, alibi_slopes=slopes, plain_options={"bias": bias})


@pytest.mark.parametrize("shape", [(4,), (3, 4)], ids=str)
def test_sinks(target, shape):
    q, k, v = target.inputs(2, 150, 140, heads=4, key_heads=2)
    sinks, visible = 2 * target.randn(*shape), reference.causal(150, 140)
    target.check(q, k, v, masks.causal(), visible, sinks=sinks)

    def ours(sinks):
        return target.attention(q, k, v, masks.causal(), sinks=sinks, return_lse=True)

    def plain(sinks):
        return reference.attention(q.double(), k.double(), v.double(), visible, sinks=sinks)

    grads = target.randn(2, 150, 4, 32), target.randn(2, 150, 4)
    (got,), (exact,) = gradients_of(ours, [sinks], *grads), gradients_of(plain, [sinks.double()], *grads)
    assert got.shape == shape
    assert_l2_close(got, exact, target.dtype, "dsinks")


def test_extreme_sinks(target):
    q, k, v = target.inputs(1, 20, 30)
    sinks = target.tensor([-math.inf, 1e30]).requires_grad_()
    out, lse = target.attention(q, k, v, sinks=sinks, return_lse=True)
    assert torch.equal(out[:, :, 0], target.run(q, k, v).out[:, :, 0])
    assert not out[:, :, 1].any()
    assert torch.autograd.grad(lse.sum(), sinks)[0].tolist() == [0, 20]


def test_every_option_at_once_against_finite_differences(portable):
    q, k, v = portable.inputs(None, 6, 7, heads=2, key_heads=1, size=3, value_size=2, dtype=torch.float64)
    bias, added, sinks = (portable.randn(*shape, dtype=torch.float64) for shape in ((2, 6, 7), (7,), (2, 2)))
    options = {"softcap": 2.0, "alibi_slopes": portable.tensor([0.1, 0.3]), "dropout_p": 0.3, "return_lse": True}

    def attend(q, k, v, bias, added, sinks):
        torch.manual_seed(1)
        mask = masks.packed([0, 2, 6], [0, 3, 7]) & masks.causal() & masks.dense(added)
        return portable.attention(q, k, v, mask, bias=bias, sinks=sinks, **options)

    leaves = [tensor.requires_grad_() for tensor in (q, k, v, bias, added, sinks)]
    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)


def test_every_option_at_once(target):
    layout = ([0, 130, 400], [0, 300, 590], 400, 590)
    visible, slopes = reference.packed(*layout, reference.causal), torch.tensor([0.1, 0.03, 0.01, 0.0])
    alibi = target.tensor(-slopes.view(4, 1, 1) * reference.packed(*layout, alibi_distance))
    tensors = [*target.inputs(None, 400, 590, 4, 2), *(target.randn(*s) for s in ((4, 400, 590), (590,), (64, 4)))]

    def ours(q, k, v, bias, added, sinks):
        mask = masks.packed(*layout[:2]) & masks.causal() & masks.dense(added)
        return target.attention(q, k, v, mask, bias=bias, sinks=sinks, softcap=4, alibi_slopes=slopes, return_lse=True)

    def plain(q, k, v, bias, added, sinks):
        return reference.attention(q, k, v, visible, bias=bias + added + alibi, sinks=sinks, softcap=4)

    grads = target.randn(400, 4, 32), target.randn(400, 4)
    pairs = gradients_of(ours, tensors, *grads), gradients_of(plain, [t.double() for t in tensors], *grads)
    for name, got, exact in zip(("dq", "dk", "dv", "dbias", "dmask", "dsinks"), *pairs, strict=True):
        assert_l2_close(got, exact, target.dtype, name)


def test_options_follow_rows_and_heads_into_separate_tiles(target):
    # Long enough that the host gives each batch row and each head of a group tiles of their own.
    layout = ([128, 100], [9000, 8500], 128, 9000)
    q, k, v = target.inputs(2, 128, 9000, heads=4, key_heads=2, size=4)
    bias, sinks, slopes = target.randn(2, 4, 1, 9000), 9 + target.randn(4), target.randn(2, 4).abs() / 9000
    keep = torch.rand(2, 4, 1, 71) < 0.9
    visible = reference.padded(*layout) & reference.blocks(keep, 128, 128, 128, 9000)
    both = bias.cpu() - slopes.cpu().view(2, 4, 1, 1) * reference.padded(*layout, alibi_distance)
    mask, plain = masks.padded(*layout[:2]) & masks.blocks(keep), {"bias": both, "sinks": sinks}
    target.check(q, k, v, mask, visible, bias=bias, sinks=sinks, alibi_slopes=slopes, plain_options=plain)


def test_padding_reaches_no_gradient_of_an_option(target):
    layout = ([20, 7], [13, 30], 20, 30)
    inside, mask = reference.padded(*layout), masks.padded(*layout[:2])
    q, k, v = target.inputs(2, 20, 30)
    bias, sinks, dout, dlse = (target.randn(*shape) for shape in ((2, 2, 20, 30), (2,), (2, 20, 2, 32), (2, 20, 2)))

    def ours(q, k, v, bias, sinks):
        return target.attention(q, k, v, mask, bias=bias, sinks=sinks, softcap=3.0, return_lse=True)

    clean = gradients_of(ours, [q, k, v, bias, sinks], dout, dlse)
    q, dout, dlse = (with_nan(tensor, ~inside.any(3)) for tensor in (q, dout, dlse[..., None]))
    k, v = (with_nan(tensor, ~inside.any(2)) for tensor in (k, v))
    bias = bias.masked_fill(~target.tensor(inside), math.nan)
    assert_identical(gradients_of(ours, [q, k, v, bias, sinks], dout, dlse[..., 0]), clean)


@pytest.mark.parametrize("deterministic", [False, True])
def test_results_repeat_bit_for_bit(target, deterministic):
    tokens = 300 if target.device == "cpu" else 4096
    q, k, v = target.inputs(1, tokens, tokens, heads=8, key_heads=2, size=128, dtype=torch.bfloat16)
    dout = torch.randn_like(q)
    first, *others = (target.run(q, k, v, masks.causal(), dout=dout, deterministic=deterministic) for _ in range(4))
    for results in others:
        assert_identical(first, results if deterministic else results._replace(dq=first.dq))


def test_deterministic_results_are_accurate(target):
    layout = ([0, 200, 200, 530], [0, 130, 140, 400], 540, 400)
    mask, visible = masks.packed(*layout[:2]) & masks.causal(), reference.packed(*layout, reference.causal)
    q, k, v = target.inputs(None, 540, 400)
    target.check(q, k, v, mask, visible, inside=reference.packed(*layout), deterministic=True, plain_options={})


@pytest.mark.parametrize("layout", ["batch", "padded", "packed"])
def test_deterministic_results_ignore_the_rest_of_the_batch(target, layout):
    own = [*target.inputs(None, 150, 310, heads=4, key_heads=2), target.randn(150, 4, 32)]

    def among(other_queries, other_keys, others):
        """The sequence's results, when it comes after so many others."""
        q_len, k_len = (150, 310) if layout == "batch" else (other_queries, other_keys)
        if layout == "packed":
            rest = [
                target.randn(others * n, *t.shape[1:]) for n, t in zip((q_len, k_len, k_len, q_len), own, strict=True)
            ]
            q, k, v, dout = (torch.cat(pair) for pair in zip(rest, own, strict=True))
            cu_q, cu_k = ([n * s for s in range(others + 1)] + [len(t)] for n, t in ((q_len, q), (k_len, k)))
            results = target.run(q, k, v, masks.packed(cu_q, cu_k) & masks.causal(), dout=dout, deterministic=True)
            return [result[-n:] for result, n in zip(results, (150, 150, 150, 310, 310), strict=True)]
        q, k, v = target.inputs(others + 1, q_len, k_len, heads=4, key_heads=2)
        dout = torch.randn_like(q)
        for whole, part in zip((q, k, v, dout), own, strict=True):
            whole[-1, : len(part)] = part
        mask = masks.causal()
        if layout == "padded":
            mask &= masks.padded([q_len] * others + [150], [k_len] * others + [310])
        results = target.run(q, k, v, mask, dout=dout, deterministic=True)
        return [result[-1, :n] for result, n in zip(results, (150, 150, 150, 310, 310), strict=True)]

    assert_identical(among(151, 333, others=1), among(401, 590, others=3))


@pytest.mark.parametrize("lack", ["float64", "head size 584", "more than 15"])
def test_what_a_kernel_cannot_serve_raises_when_forced_and_falls_back_otherwise(native, lack):
    if (native.backend, lack) == ("triton", "more than 15"):
        pytest.skip("it takes a mask of any length")
    dtype = torch.float64 if lack == "float64" else None
    q, k, v = native.inputs(1, 40, 40, size=584 if lack == "head size 584" else 64, dtype=dtype)
    mask = reduce(or_, (masks.window(-n, n) for n in range(0, 40, 2))) if lack == "more than 15" else None
    with pytest.raises(ValueError, match=f"{native.backend} does not support .*{lack}"):
        native.attention(q, k, v, mask)
    following = spanattn.explain(q, k, v, mask).backend
    assert following in (("triton", "portable") if q.is_cuda and lack == "more than 15" else ("portable",))
    assert torch.equal(spanattn.attention(q, k, v, mask), spanattn.attention(q, k, v, mask, backend=following))
