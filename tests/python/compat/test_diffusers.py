import copy

import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, dispatch_attention_fn

import reference
from spanattn.compat import diffusers as ours
from surfaces import CPU, check, everywhere


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The key lengths of the calls that reach us. The registry is put back afterwards."""
    for table in ("_backends", "_constraints", "_supported_arg_names"):
        monkeypatch.setattr(_AttentionBackendRegistry, table, dict(getattr(_AttentionBackendRegistry, table)))
    lengths, attention = [], ours.attention
    monkeypatch.setattr(
        ours, "attention", lambda q, k, *a, **kw: lengths.append(k.shape[1]) or attention(q, k, *a, **kw)
    )
    return lengths


@everywhere
@pytest.mark.parametrize("backend", ["native", "_native_math"])
def test_wan_gives_its_default_output(place, backend, calls):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "text_dim": 16, "ffn_dim": 64, "num_layers": 2}
    model = WanTransformer3DModel(**sizes, image_dim=16, added_kv_proj_dim=128).to(place.device).eval()
    video, text, image = place.randn(2, 16, 3, 12, 16), place.randn(2, 512, 16), place.randn(2, 257, 16)

    @torch.no_grad()
    def run(model):
        dtype, step = model.proj_out.weight.dtype, torch.tensor([10, 500], device=place.device)
        return model(video.to(dtype), step, text.to(dtype), image.to(dtype)).sample.float()

    exact, model = run(model), copy.deepcopy(model).to(place.dtype)
    allowed = max(2 * (run(model) - exact).norm(), 1e-5 * exact.norm())
    ours.register(backend)
    if backend != "native":
        model.set_attention_backend(backend)
    assert (run(model) - exact).norm() <= allowed
    assert calls == [144, 257, 512] * 2


@everywhere
def test_key_masks_and_lse(place):
    ours.register()
    valid = torch.rand(2, 150) < 0.7

    def call(*qkv):
        mask, wanted = valid.to(place.device), {"return_lse": True}
        return dispatch_attention_fn(*qkv, mask, scale=0.2, enable_gqa=True, attention_kwargs=wanted, backend="native")

    check(call, *place.inputs(2, 90, 150), valid[:, None, None], scale=0.2)


def test_causal_is_top_left():
    q, k, v = CPU.inputs(2, 20, 30, key_heads=4)
    check(lambda *qkv: ours.attention_backend(*qkv, is_causal=True), q, k, v, reference.causal_top_left(20, 30))


def test_bad_input():
    q, k, v = CPU.inputs(2, 8, 8)
    with pytest.raises(NotImplementedError, match="_parallel_config"):
        ours.attention_backend(q, q, q, _parallel_config=object())
    with pytest.raises(ValueError, match="enable_gqa"):
        ours.attention_backend(q, k, v)
    with pytest.raises(ValueError, match="'spanattn'"):
        ours.register("spanattn")


def test_a_back_end_may_have_eight_bits(monkeypatch):
    monkeypatch.setattr(ours, "attention", lambda *_, precision, **__: precision)
    ours.register()
    ours.register("_native_math", precision="8bit")
    q = torch.zeros(1, 4, 2, 8)
    assert [dispatch_attention_fn(q, q, q, backend=name) for name in ("native", "_native_math")] == ["full", "8bit"]
    with pytest.raises(ValueError, match="precision is 'fp8'"):
        ours.register(precision="fp8")
