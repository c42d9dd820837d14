"""SageAttention's functions, and how the other hosts ask for 8 bits. Calls this small run in full precision."""

from unittest import mock

import pytest
import torch

import reference
from spanattn._runtime import passes
from spanattn.compat import sageattention
from spanattn.compat.sageattention import sageattn, sageattn_varlen
from surfaces import CPU, CU_K, CU_Q, everywhere, packed_cells

# What each takes between the layout and `return_lse`, for a causal call with a scale of 0.2.
POSITIONAL = {
    "sageattn": (True, 0.2),
    "sageattn_qk_int8_pv_fp8_cuda_sm90": (True, "per_warp", 0.2, "fp32+fp32", True),
    "sageattn_qk_int8_pv_fp8_cuda": (True, "per_warp", 0.2, "fp32+fp16", True, False),
    "sageattn_qk_int8_pv_fp16_cuda": (True, "per_warp", 0.2, "fp32", True, False),
    "sageattn_qk_int8_pv_fp16_triton": ("triton", True, None, 0.2, True),
}


@pytest.fixture
def precisions():
    """Gives those of the calls so far."""
    with mock.patch.object(passes, "forward", wraps=passes.forward) as forward:
        yield lambda: {call.args[0].options.precision for call in forward.call_args_list}


def assert_near(got, expected, bound=5e-3):
    assert (got - expected).norm() <= bound * expected.norm()


def exact(*inputs, visible=None, **options):
    return reference.attention(*(tensor.double() for tensor in inputs), visible, **options)


@everywhere
@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("name", POSITIONAL)
def test_arguments_and_layouts(place, name, layout, precisions):
    inputs = place.inputs(2, 70, 70)
    arrange = (lambda tensor: tensor.transpose(1, 2)) if layout == "HND" else (lambda tensor: tensor)
    out, lse = getattr(sageattention, name)(*(arrange(t).contiguous() for t in inputs), layout, *POSITIONAL[name], True)
    expected, expected_lse = exact(*inputs, visible=reference.causal(70, 70), scale=0.2)
    assert out.is_contiguous()
    assert_near(arrange(out), expected)
    assert_near(lse, expected_lse.mT)
    assert precisions() == {"8bit"}


@pytest.mark.parametrize("name", POSITIONAL)
def test_a_mask_and_pytorch_s_scale_apply_in_every_function(name):
    inputs, visible = CPU.inputs(2, 20, 30), torch.rand(20, 30) < 0.5
    out = getattr(sageattention, name)(*inputs, "NHD", attn_mask=visible, scale=0.3, unknown=1)
    assert_near(out, exact(*inputs, visible=visible, scale=0.3)[0])


@everywhere
def test_varlen(place, precisions):
    q, k, v = place.inputs(None, CU_Q[-1], CU_K[-1])
    cu_q, cu_k = place.integers(CU_Q), place.integers(CU_K)
    assert_near(sageattn_varlen(q, k, v, cu_q, cu_k, 130, 150), exact(q, k, v, visible=packed_cells())[0])
    k, v, visible = k[: len(q)], v[: len(q)], reference.packed(CU_Q, CU_Q, len(q), len(q), reference.causal)
    out = sageattn_varlen(q, k, v, cu_q, cu_q.clone(), 130, 130, True, 0.2)
    assert_near(out, exact(q, k, v, visible=visible, scale=0.2)[0])
    assert precisions() == {"8bit"}


def test_what_upstream_does_not_define_raises():
    q, k, v = CPU.inputs(1, 8, 9)
    with pytest.raises(ValueError, match="8 queries and 9 keys"):
        sageattn(q, k, v, "NHD", is_causal=True)
    with pytest.raises(ValueError, match="in sequence 0, is_causal is set"):
        sageattn_varlen(q[0], k[0], v[0], [0, 3, 8], [0, 4, 9], 5, 5, is_causal=True)
    with pytest.raises(ValueError, match="tensor_layout is 'BHSD'"):
        sageattn(q, k, v, "BHSD")
    with pytest.raises(ValueError, match="must have a batch axis"):
        sageattn(q[0], k[0], v[0])
    with pytest.raises(NotImplementedError, match="dropout_p"):
        sageattn(q, k, v, "NHD", dropout_p=0.1)


@pytest.mark.fp8
def test_gpu_a_long_call_compiles_and_runs_in_eight_bits():
    inputs = [torch.randn(1, 4200, 2, 128, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    out, expected = torch.compile(sageattn, fullgraph=True, backend="aot_eager")(*inputs, "NHD"), exact(*inputs)[0]
    assert 0.01 < (out - expected).norm() / expected.norm() < 0.048


@torch.no_grad()
def test_transformers_can_ask_for_eight_bits(precisions):
    from transformers import AutoModel, LlamaConfig

    from spanattn.compat.transformers import register

    register()
    config = LlamaConfig(vocab_size=9, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model, ids = AutoModel.from_config(config, attn_implementation="eager"), torch.randint(9, (1, 12))
    expected = model(ids)[0]
    model.set_attn_implementation("spanattn_8bit")
    assert_near(model(ids)[0], expected)
    assert precisions() == {"8bit"}
