"""`compat.flex_attention` against PyTorch's own, uncompiled."""

import inspect
import warnings

import pytest
import torch
from torch.nn.attention import flex_attention as pytorchs

import reference
from spanattn import masks
from spanattn.compat import _block_masks
from spanattn.compat import flex_attention as ours
from test_mask_functions import NAMES, by_pytorch, on_each_device, recipes

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")


def inputs(device, tokens=300, batch=2, key_heads=2):
    dtype = torch.float32 if device == "cpu" else torch.float16
    return [
        torch.randn(batch, heads, tokens, 32, device=device, dtype=dtype, requires_grad=True)
        for heads in (2, key_heads, key_heads)
    ]


def plain(q, k, v, visible):
    out, lse = reference.attention(*(tensor.transpose(1, 2).double() for tensor in (q, k, v)), visible)
    return out.transpose(1, 2), lse.mT


def assert_near(results, expected):
    for result, exact in zip(results, expected, strict=True):
        torch.testing.assert_close(result.double(), exact.double(), rtol=0, atol=2e-5 if result.is_cpu else 1e-2)


def causal(b, h, i, j):
    return i >= j


def test_signatures_and_names_are_pytorchs():
    defaults = {"separate_full_blocks": True, "compute_dq_write_order": False, "dq_kv_order": True}  # of torch 2.16
    later = {"create_block_mask": [(n, inspect.Parameter.POSITIONAL_OR_KEYWORD, x) for n, x in defaults.items()]}
    for name in ("flex_attention", "create_block_mask"):
        own, theirs = (
            [(p.name, p.kind, p.default) for p in inspect.signature(getattr(m, name)).parameters.values()]
            for m in (ours, pytorchs)
        )
        assert own == theirs + [argument for argument in later.get(name, []) if argument not in theirs]
    assert ours.and_masks is pytorchs.and_masks


@on_each_device
@pytest.mark.parametrize("maker", [pytorchs, ours], ids=["pytorchs", "ours"])
@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients(device, name, maker):
    function, batch, heads = recipes(300, 2, device)[name]
    qkv, block_mask = inputs(device, key_heads=1), maker.create_block_mask(function, batch, heads, 300, 300, device)
    out, aux = ours.flex_attention(*qkv, block_mask=block_mask, enable_gqa=True, return_aux=ours.AuxRequest(lse=True))
    expected, lse = plain(*qkv, by_pytorch(function, 300, 300, batch, heads, device))
    dout = torch.randn_like(out)
    assert out.stride() == qkv[0].stride()
    assert_near(
        (out, aux.lse, *torch.autograd.grad(out, qkv, dout)), (expected, lse, *torch.autograd.grad(expected, qkv, dout))
    )


@pytest.mark.parametrize("name", NAMES)
def test_our_block_masks_are_pytorchs(name):
    function, batch, heads = recipes(700, 2, "cpu")[name]
    own, theirs = (maker.create_block_mask(function, batch or 3, heads, 700, 640, "cpu") for maker in (ours, pytorchs))
    for part, expected in zip(own.as_tuple(), theirs.as_tuple(), strict=True):
        assert torch.equal(part, expected) if isinstance(part, torch.Tensor) else part == expected


def test_later_arguments_of_a_block_mask_reach_pytorch(monkeypatch):
    monkeypatch.setattr(pytorchs, "create_block_mask", lambda *arguments: arguments[8:])
    assert ours.create_block_mask(ours.noop_mask, 1, 1, 9, 9, separate_full_blocks=False) == (False, False, True)


def test_options_mean_what_they_do_in_pytorch():
    q, k, v = (tensor.detach() for tensor in inputs("cpu"))
    block_mask = pytorchs.create_block_mask(lambda b, h, i, j: j < i - 5, 2, None, 300, 300, "cpu")
    for arguments, options in (((q, k, v), {}), ((q, k[:1], v[:1]), {"block_mask": block_mask, "scale": 0.3})):
        options |= {"return_lse": True, "kernel_options": {"BLOCK_M": 64}}
        assert_near(ours.flex_attention(*arguments, **options), pytorchs.flex_attention(*arguments, **options))


@on_each_device
def test_layers_share_one_conversion_until_anything_changes(device, monkeypatch):
    conversions, convert = [], _block_masks.of_block_mask
    monkeypatch.setattr(_block_masks, "of_block_mask", lambda *given: conversions.append(1) or convert(*given))
    qkv, shift, settings = inputs(device, 128), torch.tensor(0, device=device), {"reach": 50}

    def function(b, h, i, j):
        return (j <= i + shift) & (i - j < settings["reach"] + b)

    block_mask = pytorchs.create_block_mask(function, None, None, 128, 128, device)
    changes = [
        lambda: None,
        lambda: shift.fill_(7),
        lambda: settings.update(reach=9),
        lambda: setattr(block_mask, "mask_mod", causal),
    ]
    for count, change in enumerate(changes, 1):
        change()
        expected = plain(*qkv, by_pytorch(block_mask.mask_mod, 128, 128, 2, device=device))[0]
        assert_near([ours.flex_attention(*qkv, block_mask=block_mask) for _ in range(3)], [expected] * 3)
        assert len(conversions) == count
    block_mask.kv_num_blocks.zero_()
    assert not ours.flex_attention(*qkv, block_mask=block_mask).any()


def test_compiled_code_gives_the_same():
    qkv = inputs("cpu")
    block_mask = ours.create_block_mask(causal, None, None, 300, 300, "cpu")
    expected = ours.flex_attention(*qkv, block_mask=block_mask)
    for mask, fullgraph in ((block_mask, False), (masks.from_block_mask(block_mask), True)):
        torch.compiler.reset()
        compiled = torch.compile(ours.flex_attention, backend="aot_eager", fullgraph=fullgraph)
        assert torch.equal(compiled(*qkv, block_mask=mask), expected)


@on_each_device
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_score_mod_goes_to_pytorch_with_one_warning(device, is_compiled, monkeypatch):
    monkeypatch.setattr(ours, "_warned", set())
    qkv, score_mod = [tensor.detach() for tensor in inputs(device)], lambda score, b, h, i, j: score + 0.1 * (j - i)
    attend = torch.compile(ours.flex_attention, backend="eager", fullgraph=True) if is_compiled else ours.flex_attention
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [attend(*qkv, score_mod) for _ in range(2)]
    assert sum("softcap=, alibi_slopes= or bias=" in str(warning.message) for warning in caught) == 1
    assert_near(results, [pytorchs.flex_attention(*qkv, score_mod)] * 2)


def test_bad_calls():
    q, k, v = inputs("cpu", key_heads=1)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        ours.flex_attention(q, k, v)
    with pytest.raises(ValueError, match=r"each must be \[batch, heads"):
        ours.flex_attention(q[0], q[0], q[0])
    with pytest.raises(ValueError, match=r"made for \(256, 300\)"):
        ours.flex_attention(q, q, q, block_mask=ours.create_block_mask(causal, 1, 1, 256, 300, "cpu"))
    with pytest.raises(TypeError, match="block_mask is a Tensor"):
        ours.flex_attention(q, q, q, block_mask=q)
    with pytest.raises(TypeError, match="needs a BlockMask"):
        ours.flex_attention(q, q, q, lambda score, b, h, i, j: score, masks.causal())


@pytest.mark.gpu
def test_a_cuda_graph_refuses_a_block_mask():
    qkv, block_mask = inputs("cuda"), ours.create_block_mask(causal, None, None, 300, 300)
    with pytest.raises(RuntimeError, match="from_block_mask"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ours.flex_attention(*qkv, block_mask=block_mask)
