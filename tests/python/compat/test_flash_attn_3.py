import pytest
import torch

import reference
from spanattn.compat.flash_attn_interface import flash_attn_func, flash_attn_varlen_func
from surfaces import CPU, CU_K, CU_Q, check, everywhere, packed_cells, used_cells


def native(results):
    out, lse = results
    assert lse.is_contiguous()
    return out, lse.mT


def chunks(size):
    def rule(q_len, k_len):
        return torch.arange(k_len) // size == (torch.arange(q_len)[:, None] + k_len - q_len) // size

    return rule


@everywhere
def test_options_in_their_positions(place):
    def call(*qkv):
        return native(flash_attn_func(*qkv, 0.2, True, *[None] * 4, (40, -1), 0, 5.0, 2, True, True, 8, True))

    check(call, *place.inputs(2, 150, 90, value_size=32), reference.window(40, 0)(150, 90), scale=0.2, softcap=5.0)


@everywhere
def test_packed_sequences(place):
    lengths = (place.integers(CU_Q), torch.tensor(CU_K), 1, 1)
    q, k, v = place.inputs(None, CU_Q[-1], CU_K[-1])
    check(lambda *qkv: flash_attn_varlen_func(*qkv, *lengths, causal=True), q, k, v, packed_cells(reference.causal))


@everywhere
@pytest.mark.parametrize("chunk", [0, 48])
def test_used_lengths_set_the_diagonal_and_hide_the_rest(place, chunk):
    ranges = ([[0, 50], [70, 200], [200, 280]], [[0, 120], [150, 150], [280, 330]], CU_Q[-1], CU_K[-1])
    visible = used_cells(*ranges, reference.causal) & used_cells(*ranges, chunks(chunk or 1000))
    lengths = (place.integers(CU_Q), place.integers(CU_K), 130, 150, place.integers([50, 0, 130, 80]), [120, 0, 0, 50])

    def call(*qkv):
        return native(
            flash_attn_varlen_func(*qkv, *lengths, causal=True, attention_chunk=chunk, return_attn_probs=True)
        )

    check(call, *place.inputs(None, CU_Q[-1], CU_K[-1]), visible, inside=used_cells(*ranges))


@everywhere
@pytest.mark.parametrize(("q_len", "k_len", "size"), [(90, 150, 32), (150, 90, 45), (90, 90, 1000)])
def test_chunks(place, q_len, k_len, size):
    visible = chunks(size)(q_len, k_len)
    check(lambda *qkv: flash_attn_func(*qkv, attention_chunk=size), *place.inputs(2, q_len, k_len), visible)


def test_qv_adds_to_the_scores_and_to_the_default_scale():
    q, k, v = CPU.inputs(2, 20, 30, key_heads=4, size=16, value_size=48)
    qv = CPU.randn(2, 20, 4, 48)
    bias = torch.einsum("bihd,bjhd->bhij", qv.double(), v.double()) / 8
    expected, _ = reference.attention(q.double(), k.double(), v.double(), scale=1 / 8, bias=bias)
    torch.testing.assert_close(flash_attn_func(q, k, v, qv=qv), expected.float())


def test_bad_input():
    q, k, v = CPU.inputs(1, 8, 8)
    with pytest.raises(NotImplementedError, match="k_descale"):
        flash_attn_func(q, k, v, k_descale=torch.ones(1, 2))
    with pytest.raises(ValueError, match="attention_chunk is -1"):
        flash_attn_func(q, k, v, attention_chunk=-1)
    with pytest.raises(ValueError, match="qv has shape"):
        flash_attn_func(q, k, v, qv=v)
    with pytest.raises(ValueError, match="2 sequences but the keys have 1"):
        flash_attn_varlen_func(q[0], k[0], v[0], [0, 4, 8], [0, 8], 8, 8, seqused_k=[3])
