import inspect
import math
from functools import partial

import numpy as np
import pytest
import torch

import reference
import spanattn
from checks import Expected, Results, assert_l2_close, assert_lse_close, differentiate
from spanattn.compat import flash_attn, flash_attn_interface, flash_mla, lightx2v
from spanattn.compat.flash_attn import bert_padding
from spanattn.compat.flash_attn import flash_attn_interface as interface
from surfaces import CPU, CU_K, CU_Q, check, everywhere, from_flash_lse, on_each_device, packed_cells, used_cells

FLAGS = {
    "plain": ({}, reference.everything),
    "causal": ({"causal": True}, reference.causal),
    "window": ({"window_size": (30, 10)}, reference.window(30, 10)),
    "right-only": ({"window_size": [-1, 5]}, reference.window(None, 5)),
    "causal-window": ({"causal": True, "window_size": (30, 10)}, reference.window(30, 0)),
}
each_flag = pytest.mark.parametrize(("flags", "rule"), FLAGS.values(), ids=FLAGS)
PLAIN = {"window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "alibi_slopes": None}


def native(results):
    out, lse, dropout_mask = results[:3]
    assert dropout_mask.numel() == 0
    assert not lse.requires_grad
    return out, from_flash_lse(lse)


def distance(q_len, k_len):
    return reference.offset(q_len, k_len).abs()


@everywhere
@each_flag
@pytest.mark.parametrize(("q_len", "k_len"), [(90, 150), (150, 90)])
def test_batches(place, flags, rule, q_len, k_len):
    call = partial(flash_attn.flash_attn_func, return_attn_probs=True, **flags)
    check(lambda *qkv: native(call(*qkv)), *place.inputs(2, q_len, k_len), rule(q_len, k_len))


@everywhere
@each_flag
def test_packed_sequences_whatever_the_maximum_lengths(place, flags, rule):
    offsets = (place.integers(CU_Q), place.integers(CU_K))

    def call(*qkv):
        return native(flash_attn.flash_attn_varlen_func(*qkv, *offsets, 1, 10**6, return_attn_probs=True, **flags))

    check(call, *place.inputs(None, CU_Q[-1], CU_K[-1]), packed_cells(rule))


@everywhere
@pytest.mark.parametrize("convert", [list, torch.tensor], ids=["list", "host-int64"])
def test_host_lengths_another_value_size_and_unused_tokens(place, convert):
    visible = reference.packed(CU_Q, CU_K, 300, 350)
    q, k, v = place.inputs(None, 300, 350, value_size=32)
    offsets = (convert(CU_Q), convert(CU_K))
    check(lambda *qkv: flash_attn.flash_attn_varlen_func(*qkv, *offsets, None, None), q, k, v, visible, inside=visible)


@everywhere
def test_options_in_their_positions(place):
    slopes = torch.rand(2, 4, device=place.device) / 20
    bias = -slopes[:, :, None, None] * distance(90, 150).to(place.device)

    def call(*qkv):
        return native(flash_attn.flash_attn_func(*qkv, 0.0, 0.2, True, (70, -1), 5.0, slopes, True, True))

    check(call, *place.inputs(2, 90, 150), reference.window(70, 0)(90, 150), scale=0.2, softcap=5.0, bias=bias)


@everywhere
@pytest.mark.parametrize("kind", ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"])
def test_packed_tensors(place, kind):
    is_varlen, cu = kind.startswith("varlen"), place.integers([0, 60, 160])
    function = getattr(flash_attn, f"flash_attn_{kind}_func")

    def call(q, k, v):
        tensors = [torch.stack([q, k, v], -3)] if "qkv" in kind else [q, torch.stack([k, v], -3)]
        lengths = [cu] * len(tensors) + [100] * len(tensors) if is_varlen else []
        return native(function(*tensors, *lengths, 0.0, 0.2, True, (40, -1), return_attn_probs=True))

    visible = reference.packed(*[[0, 60, 160] if is_varlen else [0, 160]] * 2, 160, 160, reference.window(40, 0))
    check(call, *place.inputs(None if is_varlen else 2, 160, 160, key_heads=4), visible, scale=0.2)


@everywhere
def test_paged_keys(place):
    table = place.integers([[4, 1, 7], [2, 10**6, -1]])
    visible = reference.packed([0, 80, 120], [0, 150, 200], 120, 200, reference.causal)

    def paged(tokens):
        cache = tokens.new_full((8 * 64, *tokens.shape[1:]), math.nan)
        rows = torch.cat([torch.arange(n) + page * 64 for page, n in ((4, 64), (1, 64), (7, 22), (2, 50))])
        return cache.index_copy(0, rows.to(place.device), tokens).unflatten(0, (8, 64))

    def call(q, k, v):
        lengths = (place.integers([0, 80, 120]), place.integers([0, 150, 200]), 80, 150)
        return flash_attn.flash_attn_varlen_func(q, paged(k), paged(v), *lengths, causal=True, block_table=table)

    check(call, *place.inputs(None, 120, 200), visible)


@everywhere
def test_left_padded_and_unused_keys_with_slopes_for_each_sequence(place):
    q, k, v = place.inputs(None, 140, 300)
    slopes = torch.rand(2, 4, device=place.device) / 10
    q_ranges, k_ranges = [[0, 60], [60, 140]], [[10, 100], [190, 300]]
    visible = used_cells(q_ranges, k_ranges, 140, 300, reference.causal)
    by_query = slopes.repeat_interleave(torch.tensor([60, 80], device=place.device), 0).T[:, :, None]
    expected = Expected(
        q, k, v, visible, bias=-by_query * used_cells(q_ranges, k_ranges, 140, 300, distance).to(q.device)
    )
    for tensor in (k, v):
        tensor[:10] = tensor[100:190] = math.nan
    results = interface._flash_attn_varlen_forward(
        *(q, k, v, place.integers([0, 60, 140]), place.integers([0, 160, 300]), 80, 160, 0.0, None, True),
        alibi_slopes=slopes,
        leftpad_k=place.integers([10, 30]),
        seqused_k=torch.tensor([100, 140]),
    )
    expected.assert_matches(Results(*native(results)))


@everywhere
@pytest.mark.parametrize("is_varlen", [False, True], ids=["batch", "varlen"])
def test_a_ring_passes_the_merged_results_with_each_shard(place, is_varlen):
    """An unmasked shard and a causal one, in which the first queries see no key."""
    q, k, v = place.inputs(None if is_varlen else 2, 120, 220)
    dout = place.randn(*q.shape)
    cuts = [(slice(0, 130), False), (slice(130, 220), True)]
    visible = torch.cat([reference.everything(120, 130), reference.causal(120, 90)], 1)
    expected = Expected(q, k, v, visible, dout, scale=0.1)
    forward, backward = (
        getattr(interface, f"_wrapped_flash_attn_{'varlen_' * is_varlen}{name}") for name in ("forward", "backward")
    )

    shards = []
    for keys, causal in cuts:
        shard = (q, k[..., keys, :, :], v[..., keys, :, :])
        count = keys.stop - keys.start
        lengths = (place.integers([0, 120]), place.integers([0, count]), 120, count) if is_varlen else ()
        out, lse = native(forward(*shard, *lengths, 0.0, 0.1, causal, **PLAIN, return_softmax=False))
        Expected(*shard, visible[:, keys], scale=0.1).assert_matches(Results(out, lse))
        shards.append((shard, (*lengths, 0.0, 0.1, causal)))

    out, lse = expected.exact.out.to(q.dtype), expected.exact.lse.float()
    parts = []
    for shard, arguments in shards:
        gradients = [torch.full_like(tensor, math.nan) for tensor in shard]
        sums = backward(dout, *shard, out, lse.mT.contiguous(), *gradients, *arguments, **PLAIN, deterministic=False)
        torch.testing.assert_close(sums.mT, (dout.double() * out.double()).sum(-1).float())
        parts.append(gradients)
    dq, dk, dv = zip(*parts, strict=True)
    expected.assert_matches(Results(out, lse, dq[0].float() + dq[1], torch.cat(dk, -3), torch.cat(dv, -3)))


@everywhere
def test_private_passes_share_dropout_and_read_infinite_lse(place):
    q, k, v = place.inputs(2, 150, 90)
    dout = place.randn(*q.shape)
    torch.manual_seed(1)
    public = partial(flash_attn.flash_attn_func, dropout_p=0.3, causal=True, return_attn_probs=True)
    expected = differentiate(lambda *qkv: native(public(*qkv)), q, k, v, dout)
    assert_lse_close(expected.lse, Expected(q, k, v, reference.causal(150, 90)).exact.lse)

    torch.manual_seed(1)
    out, lse, _, rng_state = interface._flash_attn_forward(q, k, v, 0.3, None, True, **PLAIN, return_softmax=True)
    assert torch.equal(out, expected.out)
    assert not torch.equal(public(q, k, v)[0], out), "the generator must advance"
    assert (rng_state.shape, rng_state.dtype) == ((2,), torch.int64)
    dq, dkv = torch.full_like(q, math.nan), torch.full_like(torch.stack([k, v], 2), math.nan)
    arguments = (dout, q, k, v, out, lse, dq, *dkv.unbind(2), 0.3, None, True, *PLAIN.values(), False)
    with pytest.raises(ValueError, match="rng_state"):
        interface._flash_attn_backward(*arguments)
    assert dq.isnan().all()
    interface._flash_attn_backward(*arguments, rng_state)
    for name, got in zip(("dq", "dk", "dv"), (dq, *dkv.unbind(2)), strict=True):
        assert_l2_close(got, getattr(expected, name).double(), q.dtype, name)


def test_callers_can_branch_on_the_version_and_the_signature():
    assert "2.6.3" < flash_attn.__version__ < "2.9"
    names = list(inspect.signature(flash_attn.flash_attn_varlen_func).parameters)
    assert names[7:] == [
        *("dropout_p", "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes", "deterministic"),
        *("return_attn_probs", "block_table"),
    ]


@pytest.mark.parametrize("form", [torch.tensor, np.array, lambda pair: tuple(torch.tensor(pair))])
def test_a_window_may_be_any_pair_of_integers_and_is_read_at_each_call(form):
    qkv, window = CPU.inputs(2, 20, 30), form([5, 2])
    for function in (flash_attn.flash_attn_func, flash_attn_interface.flash_attn_func):
        check(partial(function, window_size=window), *qkv, reference.window(5, 2)(20, 30))
    (window[0] if isinstance(window, tuple) else window[:1])[...] = -1
    check(partial(flash_attn.flash_attn_func, window_size=window), *qkv, reference.window(None, 2)(20, 30))


@everywhere
@pytest.mark.parametrize(
    "function",
    [
        flash_attn.flash_attn_varlen_func,
        flash_attn_interface.flash_attn_varlen_func,
        partial(flash_attn_interface.flash_attn_varlen_func, seqused_q=[7, 10]),
        lambda *arguments: flash_mla.flash_attn_varlen_func(*arguments)[0],
        lambda *arguments: lightx2v.attention("flash_attn2", *arguments).unflatten(1, (4, 64)),
    ],
    ids=["2", "3", "3-used", "mla", "lightx2v"],
)
def test_offsets_may_start_past_0(place, function):
    cu_q, cu_k = [3, 10, 20], [5, 15, 30]
    lengths = (place.integers(cu_q), place.integers(cu_k), 10, 15)
    check(lambda *qkv: function(*qkv, *lengths), *place.inputs(None, 20, 30), reference.packed(cu_q, cu_k, 20, 30))


@on_each_device
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("seqused_k", [4, 9]),
        ("seqused_k", [4, -1]),
        ("leftpad_k", [0, -1]),
        ("block_table", [[0, 9], [2, 4]]),
        ("block_table", [[0, 9], [-1, 2]]),
        ("block_table", [[0], [2]]),
    ],
)
def test_bad_lengths_and_pages_are_reported_and_not_clamped(device, name, values):
    """Only the second sequence is at fault."""
    place = CPU._replace(device=device, dtype=torch.bfloat16)
    q, k, v = place.inputs(None, 8, 16)

    def call():
        cu_q, bad = place.integers([0, 4, 8]), {name: place.integers(values)}
        if name == "block_table":  # with gradients, so that the pages are copied
            pages, cu_k = [tensor.unflatten(0, (4, 4)) for tensor in (k, v)], place.integers([0, 4, 10])
            return flash_attn.flash_attn_varlen_func(q.requires_grad_(), *pages, cu_q, cu_k, 4, 6, **bad)
        arguments = {"seqused_k": place.integers([4, 8])} | bad
        return interface._flash_attn_varlen_forward(q, k, v, cu_q, cu_q * 2, 4, 8, 0.0, None, False, **arguments)[0]

    if device == "cpu":
        with pytest.raises(ValueError, match="in sequence 1, "):
            call()
    else:
        out = call()
        with pytest.raises(ValueError, match="-1"):
            spanattn.check()
        assert out[4:].isnan().all()


def test_bad_input():
    q, k, v = CPU.inputs(1, 8, 8)
    with pytest.raises(ValueError, match=r"window_size is \(-1, -3\)"):
        flash_attn.flash_attn_func(q, k, v, causal=True, window_size=(-1, -3))
    with pytest.raises(TypeError, match="window_size is 4"):
        flash_attn.flash_attn_func(q, k, v, window_size=4)
    with pytest.raises(TypeError, match=r"window_size\[0\] is 4.5"):
        flash_attn.flash_attn_func(q, k, v, window_size=(4.5, 0))
    with pytest.raises(ValueError, match="qkv has shape"):
        flash_attn.flash_attn_qkvpacked_func(q)
    with pytest.raises(ValueError, match="block_table has shape"):
        flash_attn.flash_attn_varlen_func(q[0], k, v, [0, 8], [0, 8], 8, 8, block_table=[0])
    with pytest.raises(ValueError, match="seqused_k has shape"):
        interface._flash_attn_varlen_forward(q[0], k[0], v[0], [0, 8], [0, 8], 8, 8, 0, 1, False, seqused_k=[1, 2])
    with pytest.raises(ValueError, match="softmax_lse has shape"):
        interface._flash_attn_backward(q, q, k, v, q, q[..., 0], *[None] * 3, 0, 1, False, *PLAIN.values(), False)


def test_unpadding_and_padding():
    states = torch.randn(2, 4, 3, requires_grad=True)
    mask, unused = torch.tensor([[0, 1, 0, 1], [1, 1, 0, 0]]), torch.tensor([[0, 0, 0, 0], [0, 0, 1, 0]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(states, mask, unused)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == ([1, 3, 4, 5, 6], [0, 2, 5], 3, [2, 2])
    assert (indices.dtype, offsets.dtype, used.dtype) == (torch.int64, torch.int32, torch.int32)
    padded, kept = bert_padding.pad_input(tokens, indices, 2, 4), (mask + unused)[..., None]
    assert torch.equal(padded, states * kept)
    dout = torch.randn_like(padded)
    assert torch.equal(torch.autograd.grad(padded, states, dout)[0], dout * kept)
    with pytest.raises(ValueError, match="attention_mask has shape"):
        bert_padding.unpad_input(states, mask.T)


def test_unpadding_concatenated_documents():
    states, lengths = torch.randn(2, 4, 3), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    assert torch.equal(tokens, torch.cat([states[0, :3], states[1]]))
