"""`accelerate` and `capture`, against the same models with PyTorch's attention under a mask of cells."""

import math
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn import functional

import reference
from diffusers_models import MODELS, TEXT, counted_calls
from spanattn.cli import main
from spanattn.compat import _video
from spanattn.compat.diffusers import accelerate, capture, register

GRID = (6, 12, 20)
OPTIONS = {
    "dense": {},
    "neighborhood": {"coefficient": [0.5]},
    "radial": {},
    "tiles": {"window": (2, 8, 8), "tile": (2, 4, 4)},
    "top_blocks": {"keep": 0.3},
}


@pytest.fixture(autouse=True)
def calls():
    with counted_calls() as lengths, torch.no_grad():
        yield lengths


@contextmanager
def masked_pytorch(name, grid, text_is_first=False):
    """Gives PyTorch's self-attention the mask, and records its inputs."""
    sdpa, seen = functional.scaled_dot_product_attention, []

    def masked(query, key, value, attn_mask=None, *arguments, **keywords):
        if key.shape[2] >= math.prod(grid):
            seen.append([tensor.transpose(1, 2) for tensor in (query, key, value)])
            cells = reference.video_cells(name, OPTIONS[name], grid, *seen[-1][:2], text_is_first)
            attn_mask = cells if attn_mask is None else cells & attn_mask
        return sdpa(query, key, value, attn_mask, *arguments, **keywords)

    with mock.patch.object(functional, "scaled_dot_product_attention", masked):
        yield seen


@pytest.mark.parametrize(
    ("family", "mask"),
    [(family, mask) for family in ("wan", "hunyuan", "cogvideox") for mask in OPTIONS]
    + [(family, "tiles") for family in ("wan_vace", "hunyuan_15", "cogvideox_15")],
)
def test_each_mask_in_each_model(family, mask, calls):
    model, inputs = MODELS[family](GRID)
    dense = model(**inputs).sample
    with masked_pytorch(mask, GRID, family.startswith("cog")) as seen:
        expected = model(**inputs).sample
    assert torch.allclose(dense, expected, rtol=0, atol=1e-4) == (mask == "dense")
    with accelerate(model, mask, mask_options=OPTIONS[mask]):
        torch.testing.assert_close(model(**inputs).sample, expected)
    assert torch.equal(model(**inputs).sample, dense)
    assert calls == [k.shape[1] for _, k, _ in seen]  # neither cross-attention nor the undone model called us


def test_the_grid_is_read_at_each_call_whatever_the_back_end_and_a_later_call_replaces_the_first():
    model, _ = MODELS["wan"](GRID)
    all_inputs = {grid: MODELS["wan"](grid)[1] for grid in (GRID, (4, 18, 20))}
    expected = {}
    for grid, inputs in all_inputs.items():
        with masked_pytorch("neighborhood", grid):
            expected[grid] = model(**inputs).sample
    register("_native_math")
    model.set_attention_backend("_native_math")
    first = accelerate(model, "top_blocks")
    accelerate(model, "neighborhood", mask_options=OPTIONS["neighborhood"])
    first.undo()
    for grid, inputs in all_inputs.items():
        arguments = [inputs[name] for name in ("hidden_states", "timestep", "encoder_hidden_states")]
        torch.testing.assert_close(model(*arguments).sample, expected[grid])


@pytest.mark.parametrize("family", ["wan", "cogvideox"])
def test_a_model_that_was_compiled_before(family):
    model, inputs = MODELS[family](GRID)
    with masked_pytorch("tiles", GRID, family == "cogvideox"):
        expected = model(**inputs).sample
    compiled = torch.compile(model, backend="eager")
    dense = compiled(**inputs).sample
    with accelerate(compiled, "tiles", mask_options=OPTIONS["tiles"]):
        for _ in range(2):
            torch.testing.assert_close(compiled(**inputs).sample, expected)
    torch.testing.assert_close(compiled(**inputs).sample, dense)


def test_gradients_after_inference():
    model, inputs = MODELS["cogvideox"](GRID)
    latents = inputs["hidden_states"].requires_grad_()
    with torch.enable_grad(), masked_pytorch("tiles", GRID, text_is_first=True):
        expected = torch.autograd.grad(model(**inputs).sample.square().sum(), latents)
    _video._arrangement.cache_clear()
    accelerate(model, "tiles", mask_options=OPTIONS["tiles"])
    with torch.inference_mode():
        model(**inputs)
    model.enable_gradient_checkpointing()
    with torch.enable_grad():
        gradient = torch.autograd.grad(model(**inputs).sample.square().sum(), latents)
    torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-4)


def test_a_layer_never_takes_the_grid_of_another_call():
    model, wide = MODELS["wan"]((2, 3, 4))
    tall = MODELS["wan"]((2, 4, 3))[1]
    accelerate(model, "tiles")
    model(**wide)
    with pytest.raises(RuntimeError, match="outside a call of the model"):
        model.forward(**tall)
    model.enable_gradient_checkpointing()
    with torch.enable_grad():
        for inputs in (wide, tall):
            model(**inputs).sample.sum().backward()
        with pytest.raises(RuntimeError, match="different grids or steps"):
            (model(**wide).sample.sum() + model(**tall).sample.sum()).backward()


def wan_pipeline():
    """With two transformers, as Wan 2.2 has."""
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    models = {name: MODELS["wan"](GRID)[0] for name in ("transformer", "transformer_2")}
    pipe = diffusers.WanPipeline(None, None, None, scheduler, **models, boundary_ratio=0.6)
    pipe.set_progress_bar_config(disable=True)
    prompts = dict(zip(("prompt_embeds", "negative_prompt_embeds"), torch.randn(2, 1, TEXT, 8), strict=True))
    sizes = {"height": 64, "width": 96, "num_frames": 5, "num_inference_steps": 4}
    return pipe, lambda: pipe(**prompts, **sizes, output_type="latent", generator=torch.manual_seed(0)).frames


def test_the_first_steps_and_layers_of_every_run_are_dense(monkeypatch):
    (pipe, run), seen = wan_pipeline(), []

    def attention(q, k, v, mask, *, precision, **_):
        seen.append((mask is not None, precision))
        return v

    monkeypatch.setattr(_video, "attention", attention)
    accelerate(pipe, mask="neighborhood", precision="8bit", dense_steps=1, dense_layers=1)
    for _ in range(2):
        run()
    with_guidance = 2
    sparse = [False, False] * with_guidance + [False, True] * with_guidance * 3
    assert seen == [(is_sparse, "8bit") for is_sparse in sparse * 2]


def test_capturing_changes_nothing_and_the_benchmark_reads_the_file(tmp_path):
    (pipe, run), path = wan_pipeline(), tmp_path / "qkv.safetensors"
    with masked_pytorch("dense", (2, 4, 6)) as seen:
        expected = run()
    with capture(pipe, path, steps=[0, 3], layers=[1]):
        torch.testing.assert_close(run(), expected)
    tensors = load_file(path)
    assert len(tensors) == 6
    torch.testing.assert_close([tensors[f"step3.layer1.{role}"] for role in "qkv"], seen[3 * 4 + 1])
    assert main(["bench", "--inputs", str(path), "--mask", "radial", "--turns", "1", "--turn-ms", "1"]) == 0
    with pytest.raises(FileExistsError), capture(pipe, path):
        pass
    assert load_file(path).keys() == tensors.keys()


@pytest.mark.parametrize(
    ("family", "order"), [("cogvideox", [*range(TEXT, TEXT + 24), *range(TEXT)]), ("hunyuan", [*range(24 + 6)])]
)
def test_a_capture_has_the_video_first_and_no_padding(tmp_path, family, order):
    model, inputs = MODELS[family]((2, 3, 4))
    with masked_pytorch("dense", (2, 3, 4)) as seen:
        model(**inputs)
    with accelerate(model), capture(model, tmp_path / "file"):
        model(**inputs)
    with safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata() == {"step0.layer0.grid": "2,3,4"}
        assert torch.equal(file.get_tensor("step0.layer0.k"), seen[0][1][:1, order])


def test_a_capture_that_misses_says_so(tmp_path):
    model, inputs = MODELS["wan"]((2, 3, 4))
    with pytest.raises(ValueError, match="never reached layer 7"), capture(model, tmp_path / "file", layers=[7]):
        model(**inputs)
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mask": "nbhd"}, "mask is 'nbhd'"),
        ({"mask": "radial", "mask_options": {"keep": 0.1}}, "radial has no option 'keep'"),
        ({"mask": "top_blocks", "mask_options": {"keep": 2}}, "keep is 2"),
        ({"precision": "fp8"}, "precision is 'fp8'"),
        ({"dense_layers": -1}, "dense_layers is -1"),
        ({"mask": "radial", "dense_layers": 2}, "leaves none of the 2 layers"),
        ({"mask": "radial", "dense_steps": 2}, "dense_steps needs a pipeline"),
    ],
)
def test_bad_choices(keywords, message):
    with pytest.raises(ValueError, match=message):
        accelerate(MODELS["wan"]((1, 1, 1))[0], **keywords)


def test_what_cannot_be_accelerated_is_named():
    with pytest.raises(ValueError, match="MochiTransformer3DModel is not supported"):
        accelerate(SimpleNamespace(transformer=MODELS["mochi"]((1, 1, 1))[0]))
    with pytest.raises(ValueError, match="SimpleNamespace is not supported"):
        accelerate(SimpleNamespace(unet=None))

    class Foreign:
        def __call__(self, layer, hidden_states, *_):
            return hidden_states

    model, inputs = MODELS["wan"]((2, 3, 4))
    accelerate(model)
    model.blocks[1].attn1.set_processor(Foreign())
    with pytest.raises(RuntimeError, match="Foreign, the processor of layer 1"):
        model(**inputs)
