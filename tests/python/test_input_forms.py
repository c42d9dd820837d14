"""Input as users pass it: views, lists, any integers, and whatever modes torch is in."""

import contextlib

import pytest
import torch

import reference
from checks import Expected, assert_identical
from spanattn import masks

pytestmark = pytest.mark.each_cpu_level


def misaligned(tensor):
    return tensor.new_full((tensor.numel() + 1,), torch.nan)[1:].view_as(tensor).copy_(tensor)


def within(tensor, *growth):
    """The tensor as a corner of a larger one that is full of NaN."""
    larger = tensor.new_full([size + more for size, more in zip(tensor.shape, growth, strict=True)], torch.nan)
    return larger[tuple(slice(size) for size in tensor.shape)].copy_(tensor)


VIEWS = {
    "heads_first": lambda tensor: tensor.transpose(1, 2).contiguous().transpose(1, 2),
    "tokens_first": lambda tensor: tensor.transpose(0, 1).contiguous().transpose(0, 1),
    "size_first": lambda tensor: tensor.transpose(1, 3).contiguous().transpose(1, 3),
    "every_other_element": lambda tensor: tensor.repeat_interleave(2, 3)[..., ::2],
    "fused_projection": lambda tensor: torch.stack([tensor * torch.nan, tensor, tensor * torch.nan], 2)[:, :, 1],
    "cache": lambda tensor: within(tensor, 1, 50, 2, 8),
    "odd_rows": lambda tensor: within(tensor, 0, 0, 0, 3),
    "misaligned": misaligned,
}


@contextlib.contextmanager
def restoring(get, set_, value):
    before = get()
    set_(value)
    try:
        yield
    finally:
        set_(before)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("size", [40, 128])
def test_views(target, view, size):
    inputs = target.inputs(2, 140, 140, heads=4, key_heads=2, size=size, dtype=torch.bfloat16)
    dout = torch.randn_like(inputs[0])
    expected = Expected(*inputs, reference.causal(140, 140), dout)
    views = [VIEWS[view](tensor) for tensor in inputs]
    results = target.run(*views, masks.causal(), dout=VIEWS[view](dout))
    assert results.out.is_contiguous()
    expected.assert_matches(results)
    expected.assert_matches(results._replace(out=target.attention(*views, masks.causal())))
    assert_identical(views, inputs)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("names", ["q", "kv"])
def test_broadcast_inputs(target, axis, names):
    inputs = zip("qkv", target.inputs(2, 140, 161, dtype=torch.bfloat16), strict=True)
    q, k, v = (t.narrow(axis, 0, 1).expand_as(t) if name in names else t for name, t in inputs)
    dout = target.randn(1, 1, 1, 1, dtype=torch.bfloat16).expand_as(q)
    results = target.run(q, k, v, dout=dout)
    Expected(q, k, v, None, dout).assert_matches(results, unit_normal=False)


def test_one_tensor_as_q_k_and_v(target):
    x = target.randn(1, 30, 2, 16).requires_grad_()
    dout = torch.randn_like(x)
    results = target.run(x, x, x, dout=dout)
    torch.testing.assert_close(torch.autograd.grad(target.attention(x, x, x), x, dout)[0], sum(results[2:]))


@pytest.mark.parametrize("form", ["list", "tuple", "host", "strided", "int64", "int16", "uint8", "mixed"])
def test_integers_in_any_form(target, form):
    def given(values, is_first=True):
        if form in ("list", "tuple"):
            return values if form == "list" else tuple(values)
        if form == "host" or (form == "mixed" and is_first):
            return torch.tensor(values, dtype=torch.int32)
        if form == "strided":
            return target.tensor(values).repeat_interleave(2, -1)[..., ::2]
        return target.tensor(values, getattr(torch, form, torch.int64))

    def outs(given):
        candidates = (
            masks.packed(given([0, 130, 200]), given([0, 20, 250], False)),
            masks.padded(given([150]), given([255], False)) & masks.causal(),
            masks.spans(given([[0, 140], [9, 200]]), given([[3, 77], [130, 255]], False), given([1, 2])),
            masks.blocks(given([[0, 2, 1], [1, 0, 0]])),
        )
        return [target.attention(q, k, v, mask) for mask in candidates]

    q, k, v = target.inputs(1, 200, 260)
    assert_identical(outs(given), outs(lambda values, _=True: target.tensor(values, torch.int32)))


def test_expanded_and_transposed_block_maps(target):
    keep = torch.rand(5, 3) < 0.5
    mask = masks.blocks(target.tensor(keep).T.expand(2, 2, 3, 5), 64)
    target.check(*target.inputs(2, 190, 300), mask, reference.blocks(keep.T, 64, 64, 190, 300))


def test_options_as_lists_and_other_numbers(target):
    q, k, v = target.inputs(1, 9, 9)
    loose = target.attention(q, k, v, scale=torch.tensor(0.5), softcap=3, sinks=[1, 2], alibi_slopes=[0.5, 0.25])
    tensors = {"sinks": target.tensor([1.0, 2.0]), "alibi_slopes": target.tensor([0.5, 0.25])}
    assert torch.equal(loose, target.attention(q, k, v, scale=0.5, softcap=3.0, **tensors))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_the_inputs_and_nothing_else(target, dtype):
    q, k, v = target.inputs(1, 40, 50, dtype=torch.float32)
    dout = torch.randn_like(q).to(dtype)
    with torch.autocast(target.device, dtype):
        results = target.run(q, k, v.to(dtype), dout=dout)
    assert (results.out.dtype, results.lse.dtype, results.dq.dtype) == (dtype, torch.float32, torch.float32)
    assert_identical(results, target.run(q.to(dtype), k.to(dtype), v.to(dtype), dout=dout))


def test_autocast_leaves_float64_alone(portable):
    with torch.autocast(portable.device, torch.bfloat16):
        assert portable.attention(*portable.inputs(1, 4, 4, dtype=torch.float64)).dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_default_dtype_and_device_change_nothing(target, dtype):
    q, k, v = target.inputs(1, 140, 140)
    dout = torch.randn_like(q)
    options = {"sinks": [0.1, 0.2], "alibi_slopes": [0.3, 0.01], "dropout_p": 0.2}

    def results():
        torch.manual_seed(0)
        either = masks.neighborhood(140, 2) & (masks.causal() | masks.spans([[0, 9]], [[3, 50]], [1]))
        return target.run(q, k, v, masks.packed([0, 60, 130]) & either, dout=dout, **options)

    with restoring(torch.get_default_dtype, torch.set_default_dtype, dtype), torch.device("meta"):
        changed = results()
    assert_identical(changed, results())


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_float32_stays_exact_under_lowered_matmul_precision(float32_target, precision):
    q, k, v = float32_target.inputs(1, 200, 200, size=64)
    dout = torch.randn_like(q)
    with restoring(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, precision):
        results = float32_target.run(q, k, v, dout=dout)
        assert torch.get_float32_matmul_precision() == precision
    Expected(q, k, v, None, dout).assert_matches(results)


def test_torchs_deterministic_mode_is_served(target):
    mask = masks.packed(target.tensor([0, 9, 40])) & masks.spans([[0, 40]], [[2, 40]], [1])
    visible = reference.packed([0, 9, 40], [0, 9, 40], 40, 40) & reference.spans([[0, 40]], [[2, 40]], [1], 40, 40)
    q, k, v = target.inputs(1, 40, 40)
    dout = torch.randn_like(q)
    with restoring(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True):
        results = target.run(q, k, v, mask, dout=dout)
    Expected(q, k, v, visible, dout).assert_matches(results)


def test_results_can_be_changed_in_place(target):
    q, k, v = target.inputs(None, 9, 9)
    out = target.attention(q.requires_grad_(), k, v)
    expected = 2 * out
    assert torch.equal(out.mul_(2), expected)


def test_slopes_and_sinks_may_lie_on_the_host(target):
    q, k, v = target.inputs(1, 20, 30)
    values = torch.tensor([0.5, 0.25])
    expected = target.attention(q, k, v, alibi_slopes=values.to(q.device), sinks=values.to(q.device))
    assert torch.equal(target.attention(q, k, v, alibi_slopes=values, sinks=values.tolist()), expected)


def test_a_reversed_numpy_array_is_a_map_like_any_other():
    keep = torch.eye(3, dtype=torch.bool)
    assert torch.equal(masks.blocks(keep.numpy()[::-1], 1).to_dense(3, 3)[0, 0], keep.flip(0))
