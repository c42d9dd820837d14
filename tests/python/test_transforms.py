"""`torch.func`: a transform gives what plain autograd gives for each sample alone."""

import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap

import reference
import spanattn
from checks import assert_l2_close
from paged_cache import Cache
from spanattn import masks
from spanattn._runtime import passes

SAMPLES, TOKENS, HEADS = 3, 40, 4
CAUSAL = reference.causal(TOKENS, TOKENS)
KEEP = torch.tensor([[[1, 0], [1, 1]], [[1, 1], [0, 1]]] * 2).bool()


def samples(target):
    return [target.randn(SAMPLES, 2, TOKENS, heads, 32) for heads in (HEADS, 2, 2)]


def loss_of(results):
    out, lse = results
    return (out.sum(-1, dtype=lse.dtype) * torch.arange(TOKENS, device=out.device)[:, None].sin() + lse).sum()


def assert_as_each_alone(ours, plain, inputs, dims):
    """Per-sample gradients of all inputs, against float64 autograd."""
    got = vmap(grad(lambda *each: loss_of(ours(*each)), tuple(range(len(inputs)))), dims)(*inputs)
    for number in range(SAMPLES):
        each = [t if dim is None else t.select(dim, number) for t, dim in zip(inputs, dims, strict=True)]
        each = [tensor.double().requires_grad_() for tensor in each]
        for gradient, exact in zip(got, torch.autograd.grad(loss_of(plain(*each)), each), strict=True):
            assert_l2_close(gradient[number], exact, inputs[0].dtype, "gradient")


@pytest.mark.parametrize("dims", [(0, 0, 0), (0, None, None), (None, 2, None)], ids=str)
@pytest.mark.parametrize("by_head", [False, True])
def test_per_sample_gradients(target, dims, by_head):
    inputs = [t[0] if dim is None else t.movedim(0, dim) for t, dim in zip(samples(target), dims, strict=True)]
    mask = masks.causal() & masks.blocks(KEEP, 20) if by_head else masks.causal()
    visible = CAUSAL & reference.blocks(KEEP, 20, 20, TOKENS, TOKENS) if by_head else CAUSAL
    ours = lambda *qkv: target.attention(*qkv, mask, return_lse=True)  # noqa: E731
    assert_as_each_alone(ours, lambda *qkv: reference.attention(*qkv, visible), inputs, dims)


@pytest.mark.parametrize("dim", [0, None])
def test_per_sample_gradients_of_bias_sinks_and_a_dense_mask(float32_target, dim):
    learnt = [float32_target.randn(SAMPLES, *shape) for shape in ((TOKENS, TOKENS), (HEADS,), (1, TOKENS))]

    def ours(q, k, v, bias, sinks, added):
        mask = masks.dense(added.expand(TOKENS, -1)).frozen()
        return float32_target.attention(q, k, v, mask, bias=bias, sinks=sinks, return_lse=True)

    def plain(q, k, v, bias, sinks, added):
        return reference.attention(q, k, v, bias=bias + added, sinks=sinks)

    inputs = [*samples(float32_target), *(tensor[0] if dim is None else tensor for tensor in learnt)]
    assert_as_each_alone(ours, plain, inputs, (0, 0, 0, dim, dim, dim))


def test_each_sample_may_have_its_own_lengths_or_pages(target):
    (q, k, v), lengths = samples(target), target.tensor([[40, 3], [0, 17], [9, 9]])
    cache = Cache(target, [40, 17], 16)
    for function in (
        lambda q, lens: target.attention(q, k[0], v[0], masks.padded(lens) & masks.causal()),
        lambda q, lens: target.attention(q, cache.k, cache.v, masks.padded(k_lens=lens), **cache.arguments),
    ):
        assert torch.equal(vmap(function)(q, lengths), torch.stack(list(map(function, q, lengths))))


def test_samples_with_one_mask_are_one_call_that_keeps_nothing(monkeypatch):
    q, calls, forward = torch.randn(2, SAMPLES, TOKENS, 2, 8), [], passes.forward
    monkeypatch.setattr(passes, "forward", lambda call, wanted: calls.append(wanted) or forward(call, wanted))
    mask = masks.packed([0, 9, TOKENS])
    out = vmap(vmap(lambda x: spanattn.attention(x, x, x, mask)))(q)
    assert [wanted.rounding for wanted in calls] == [False]
    torch.testing.assert_close(out[1, 2], spanattn.attention(*[q[1, 2]] * 3, mask))


def test_transforms_compose_with_each_other_and_with_autograd():
    x = torch.randn(SAMPLES, 6, 2, 4, requires_grad=True)

    def through(function):
        total = lambda x: vmap(function)(x).square().sum()  # noqa: E731
        values = vmap(torch.func.grad_and_value(lambda x: function(x).square().sum()))(x)[1]
        compiled = torch.compile(vmap(grad(lambda x: function(x).square().sum())), backend="aot_eager", fullgraph=True)
        by_autograd = [torch.autograd.grad(loss, x)[0] for loss in (total(x), values.sum())]
        return grad(total)(x), jacrev(function)(x[0]), compiled(x.detach()), *by_autograd

    ours = through(lambda x: spanattn.attention(x, 2 * x, x.sin(), masks.causal()))
    plain = through(lambda x: reference.attention(x, 2 * x, x.sin(), reference.causal(6, 6))[0])
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)


def test_vjp_uses_the_mask_that_the_forward_pass_saw():
    x, offsets = torch.randn(12, 2, 4), torch.tensor([0, 5, 12])
    _, pull = vjp(lambda x: spanattn.attention(x, x, x, masks.packed(offsets)), x)
    before = pull(x)
    offsets.data[1] = 9
    torch.testing.assert_close(pull(x), before)


def test_dropout_follows_vmap_s_randomness():
    x = torch.randn(TOKENS, 2, 8).expand(2, -1, -1, -1)

    def twice(randomness):
        return vmap(lambda x: spanattn.attention(x, x, x, dropout_p=0.5), randomness=randomness)(x)

    assert torch.equal(*twice("same"))
    assert not torch.equal(*twice("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        twice("error")


def test_derivatives_that_do_not_exist_raise():
    x = torch.randn(6, 2, 4, requires_grad=True)
    first = grad(lambda x: (spanattn.attention(x, x, x) + x**3).sum())
    with pytest.raises(RuntimeError, match="no second derivative"):
        first(x).sum().backward()
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad(lambda x: first(x).sum())(x)


CACHE, ONES = torch.ones(1, 8, 2, 4), torch.ones(1, 6, 2, 4)


def paged(q, bias=None):
    return spanattn.attention(q, CACHE, CACHE, masks.padded(k_lens=[8]), first_slots=[0], bias=bias)


WITHOUT_GRADIENTS = {
    "8 bits": (lambda x: spanattn.attention(x, x, x, precision="8bit"), "no backward pass"),
    "pages": (paged, "q requires a gradient"),
    "pages and a bias": (lambda x: paged(ONES, x[0, 0].flatten()), "bias requires a gradient"),
    "out": (lambda x: spanattn.attention(x, x, x, out=torch.empty_like(x)), "q requires a gradient"),
    "slopes": (lambda x: spanattn.attention(x, x, x, alibi_slopes=x[0, 0, :, 0]), "alibi_slopes requires a gradient"),
    "append": (lambda x: spanattn.append(CACHE.clone(), CACHE.clone(), x, x, [0]), "k requires a gradient"),
}


@pytest.mark.parametrize(("function", "message"), WITHOUT_GRADIENTS.values(), ids=WITHOUT_GRADIENTS)
def test_vmap_does_not_hide_that_a_gradient_is_needed(function, message):
    x = torch.randn(3, 1, 6, 2, 4)
    with pytest.raises(ValueError, match=message):
        grad(lambda x: vmap(function)(x).sum())(x)
    with pytest.raises(ValueError, match=message):
        vmap(function)(x.requires_grad_())


def test_an_exported_paged_call_has_no_gradient():
    class Paged(torch.nn.Module):
        def forward(self, q):
            return paged(q)

    program = torch.export.export(Paged(), (ONES,), strict=False).module()
    q = torch.randn(1, 6, 2, 4, requires_grad=True)
    out = program(q)
    assert torch.equal(out, paged(q.detach()))
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()
