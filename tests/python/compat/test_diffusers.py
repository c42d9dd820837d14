import copy
from unittest import mock

import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.hooks.layer_skip import AttentionScoreSkipFunctionMode
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.attention_processor import Attention

import reference
from diffusers_models import MODELS, counted_calls
from spanattn.compat import diffusers as ours
from spanattn.compat.diffusers import _backend
from surfaces import CPU, check, everywhere


@pytest.fixture(autouse=True)
def calls():
    with counted_calls() as lengths:
        yield lengths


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
    with pytest.raises(ValueError, match="_parallel_config"):
        ours.attention_backend(q, q, q, _parallel_config=object())
    with pytest.raises(ValueError, match="enable_gqa"):
        ours.attention_backend(q, k, v)
    with pytest.raises(ValueError, match="'spanattn'"):
        ours.register("spanattn")


def test_a_back_end_may_have_eight_bits(monkeypatch):
    monkeypatch.setattr(_backend, "attention", lambda *_, precision, **__: precision)
    ours.register()
    ours.register("_native_math", precision="8bit")
    q = torch.zeros(1, 4, 2, 8)
    assert [dispatch_attention_fn(q, q, q, backend=name) for name in ("native", "_native_math")] == ["full", "8bit"]
    with pytest.raises(ValueError, match="precision is 'fp8'"):
        ours.register(precision="fp8")


@pytest.mark.parametrize("name", ["cogvideox", "mochi", "sd3"])
@torch.no_grad()
def test_models_that_bypass_the_dispatcher(name, calls):
    model, inputs = MODELS[name]((2, 3, 4))
    expected = model(**inputs).sample
    ours.register("_native_math")
    assert torch.equal(model(**inputs).sample, expected)
    assert not calls
    ours.register()
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=AssertionError):
        torch.testing.assert_close(model(**inputs).sample, expected)
    assert len(calls) >= 2


@pytest.mark.parametrize("name", ["cogvideox", "wan"])
@torch.no_grad()
def test_a_registered_model_compiles_as_one_graph(name):
    model, inputs = MODELS[name]((2, 3, 4))
    expected, graphs = model(**inputs).sample, []
    with counted_calls(counts=False):
        ours.register()
        compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
        torch.testing.assert_close(compiled(**inputs).sample, expected)
    assert "spanattn.attention" in graphs[0]


def test_an_autoencoder_s_large_heads_stay_with_pytorch(calls):
    ours.register()
    for size in (512, 256):
        Attention(8, heads=1, dim_head=size)(torch.randn(1, size // 64, 8))
    assert calls == [4]


@pytest.mark.parametrize("name", ["cogvideox", "hunyuan"])
@pytest.mark.parametrize("switch", [lambda _: ours.register(), ours.accelerate], ids=["register", "accelerate"])
@torch.no_grad()
def test_perturbed_attention_guidance_still_skips_the_scores(name, switch):
    model, inputs = MODELS[name]((2, 3, 4))
    plain = model(**inputs).sample
    with AttentionScoreSkipFunctionMode():
        expected = model(**inputs).sample
        switch(model)
        torch.testing.assert_close(model(**inputs).sample, expected)
    assert not torch.allclose(plain, expected, atol=1e-4)
