"""A plain call's second time takes a shorter way, which must not show."""

import pytest
import torch
from torch.autograd import forward_ad

import spanattn
from checks import assert_identical
from spanattn import masks
from spanattn._api import repeats
from spanattn._runtime import passes

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def _nothing_kept(monkeypatch):
    monkeypatch.setattr(repeats, "_kept", {})


def inputs(device, queries=70, keys=70, value_size=32, dtype=torch.bfloat16):
    shapes = (2, queries, 4, 32), (2, keys, 2, 32), (2, keys, 2, value_size)
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def usual(*arguments, **options):
    return spanattn.attention(*arguments, return_lse=True, **options)[0]


def warm(*arguments, **options):
    for _ in range(2):  # a new mask is placed by the first
        spanattn.attention(*arguments, **options)


@pytest.mark.parametrize("mask", [None, masks.causal(), masks.window(9, 2)], ids=["none", "causal", "window"])
@pytest.mark.parametrize("sizes", [{}, {"value_size": 16}, {"queries": 1, "keys": 5000}], ids=str)
@pytest.mark.parametrize("scale", [None, 0.7])
def test_it_reads_the_new_tensors(device, mask, sizes, scale, monkeypatch):
    first, second = inputs(device, **sizes), inputs(device, **sizes)
    expected = [usual(*qkv, mask, scale=scale) for qkv in (first, second)]
    warm(*first, mask, scale=scale)
    monkeypatch.delattr(passes, "forward")
    assert_identical([spanattn.attention(*qkv, mask, scale=scale) for qkv in (first, second)], expected)


@pytest.mark.parametrize("batch", [1, 2])
def test_its_result_is_contiguous_whatever_the_strides_of_q(device, batch):
    q, k, v = (tensor[:batch] for tensor in inputs(device, queries=1 if batch == 1 else 70))
    q = q.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    warm(q, k, v)
    assert spanattn.attention(q, k, v).stride() == usual(q, k, v).stride()


def test_tensors_at_low_addresses_take_it_too(device, monkeypatch):
    """Debian's Python has its heap there."""
    monkeypatch.setattr(repeats, "SURELY_MEMORY", 1 << 64)
    qkv = inputs(device)
    expected = usual(*qkv)
    warm(*qkv)
    monkeypatch.delattr(passes, "forward")
    assert_identical([spanattn.attention(*qkv)], [expected])


def test_calls_that_differ_in_one_thing_are_told_apart(device):
    q, k, v = inputs(device)
    shifted = torch.randn(q.numel() + 1, device=device).to(q.dtype)[1:].view(q.shape)
    calls = [
        (q, k, v, None, None),
        (q, k, v, None, 0.5),
        (q, k, v, masks.causal(), None),
        (q, k, v, masks.window(3, 0), None),
        (q, k[:, :50], v[:, :50], None, None),
        (shifted, k, v, None, None),
        (q.half(), k.half(), v.half(), None, None),
    ]
    for n in range(3):
        for change in (torch._neg_view, lambda t: t.transpose(1, 2).contiguous().transpose(1, 2)):
            calls.append((*(change(t) if m == n else t for m, t in enumerate((q, k, v))), None, None))
    for *arguments, scale in calls * 3:
        assert_identical([spanattn.attention(*arguments, scale=scale)], [usual(*arguments, scale=scale)])


def test_a_call_that_overtakes_another_leaves_its_addresses_alone(device, monkeypatch):
    """As another thread's may, once the first has let go of the interpreter."""
    first, second, forward, results = inputs(device), inputs(device), repeats.library.spanattn_forward, []

    def overtaken(call):
        monkeypatch.setattr(repeats.library, "spanattn_forward", forward)
        results.append(spanattn.attention(*second))
        return forward(call)

    warm(*first)
    monkeypatch.setattr(repeats.library, "spanattn_forward", overtaken)
    results.append(spanattn.attention(*first))
    assert_identical(results, [usual(*second), usual(*first)])


def test_a_mask_with_tensors_is_read_again(device):
    qkv, lengths = inputs(device), torch.tensor([70, 70], device=device)
    mask = masks.padded(lengths, lengths)
    warm(*qkv, mask)
    lengths[1] = 5
    assert not spanattn.attention(*qkv, mask)[1, 5:].any()


def test_torchs_modes_still_apply(device):
    q, k, v = inputs(device)
    warm(q, k, v)
    with torch.autocast(device, torch.float16):
        assert spanattn.attention(q, k, v).dtype == torch.float16
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        spanattn.attention(q, k, v)
    assert spanattn.attention(q, k, v.requires_grad_()).requires_grad


def test_a_freed_storage_is_still_refused(device):
    q, k, v = inputs(device)
    warm(q, k, v)
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"k has shape .* but no memory"):
        spanattn.attention(q, k, v)


def test_a_bad_variable_is_still_named(device, monkeypatch):
    qkv, name = inputs(device), {"cpu": "SPANATTN_CPU_LEVEL", "cuda": "SPANATTN_SM80_TILES"}[device]
    warm(*qkv)
    monkeypatch.setenv(name, "huge")
    with pytest.raises(ValueError, match=name):
        spanattn.attention(*qkv)
