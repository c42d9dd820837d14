"""The node, with stand-ins for the parts of ComfyUI that it meets. ComfyUI is not published as a package."""

import copy
import runpy
from types import SimpleNamespace

import pytest
import torch

import reference
import spanattn
from checks import assert_l2_close
from spanattn.cli import main
from spanattn.compat import _video, comfyui
from surfaces import CPU, everywhere

GRID, VIDEO = (4, 14, 20), 1120
LATENTS = torch.zeros(1, 1, 4, 27, 40)  # the odd height is padded
SIGMAS = torch.tensor([1.0, 0.8, 0.5, 0.0])
TILES = {"window": (2, 8, 8), "tile": (2, 4, 4)}


def model_named(name, **attributes):
    return type(name, (), {"patch_size": (1, 2, 2), **attributes})()


class Patcher:
    def __init__(self, model):
        self.model, self.model_options, self.wrappers = model, {"transformer_options": {}}, {}

    def clone(self):
        clone = Patcher(self.model)
        clone.model_options["transformer_options"] |= self.model_options["transformer_options"]
        clone.wrappers = copy.copy(self.wrappers)
        return clone

    def get_model_object(self, name):
        return {"diffusion_model": self.model}[name]

    def add_wrapper_with_key(self, kind, key, wrapper):
        assert (kind, key) not in self.wrappers
        self.wrappers[kind, key] = wrapper

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def run(self, calls, sigma=0.5, **conditions):
        """The results of a model that makes these calls. ComfyUI's own attention returns a word."""

        def executor(x, t, c_concat, context, control, options, **_):
            override, keywords = options["optimized_attention_override"], {"transformer_options": options}
            return [override(lambda *_, **__: "ComfyUI's", *args, **kwargs, **keywords) for args, kwargs in calls]

        executor.class_obj = SimpleNamespace(diffusion_model=self.model)
        options = {**self.model_options["transformer_options"], "sample_sigmas": SIGMAS}
        wrapper, context = self.wrappers["apply_model", "spanattn"], torch.zeros(1, 512, 1)
        return wrapper(executor, LATENTS, torch.tensor([sigma]), None, context, None, options, **conditions)


def patched(patcher, mask="dense", precision="full", dense_steps=0, dense_layers=0, **options):
    node = comfyui.NODE_CLASS_MAPPINGS["SpanattnAttention"]()
    return getattr(node, node.FUNCTION)(patcher, mask, precision, dense_steps, dense_layers, **options)[0]


def flat_call(q, k, v, **keywords):
    return [tensor.flatten(2) for tensor in (q, k, v)], {"heads": q.shape[2], **keywords}


def exact(q, k, v, visible=None, **options):
    return reference.attention(q.double(), k.double(), v.double(), visible, **options)[0]


@everywhere
@pytest.mark.parametrize("mask_shape", [None, (20, 30), (2, 1, 30), (2, 4, 20, 30)])
def test_every_layout_in_any_model(place, mask_shape):
    q, k, v = place.inputs(2, 20, 30)
    mask = mask_shape and torch.rand(mask_shape, device=place.device) < 0.7
    visible = mask[:, None] if mask_shape == (2, 1, 30) else mask
    heads_first = [*(tensor.transpose(1, 2) for tensor in (q, k, v)), 4, mask]
    keywords = {"scale": 0.2, "enable_gqa": True, "_inside_attn_wrapper": True}
    calls = [
        flat_call(q, k, v, mask=mask, **keywords),
        (heads_first, {"skip_reshape": True, **keywords}),
        (heads_first, {"skip_reshape": True, "skip_output_reshape": True, **keywords}),
    ]
    flat, also_flat, by_head = patched(Patcher(model_named("Flux"))).run(calls)
    assert_l2_close(flat, exact(q, k, v, visible, scale=0.2).flatten(2), q.dtype)
    assert torch.equal(also_flat, flat)
    assert torch.equal(by_head.transpose(1, 2).flatten(2), flat)


@everywhere
@pytest.mark.parametrize(
    ("model", "text", "text_is_first"),
    [
        (model_named("WanModel"), 0, False),
        (model_named("HunyuanVideo", double_blocks=[SimpleNamespace(flipped_img_txt=True)]), 30, False),
        (model_named("HunyuanVideo", double_blocks=[SimpleNamespace()]), 30, True),
    ],
    ids=["wan", "hunyuan-text-last", "hunyuan-text-first"],
)
@pytest.mark.parametrize(("name", "options"), [("neighborhood", {}), ("top_blocks", {}), ("tiles", TILES)])
def test_only_the_video_s_self_attention_is_sparse(place, model, text, text_is_first, name, options):
    q, k, v = place.inputs(1, VIDEO + text, VIDEO + text, 2, 2)
    others = [flat_call(q, k[:, :30], v[:, :30]), flat_call(q[:, :30], k[:, :30], v[:, :30])]
    patcher = patched(Patcher(model), name, mask_options=", ".join(f"{key}={value}" for key, value in options.items()))
    out, *rest = patcher.run([flat_call(q, k, v), *others])
    visible = reference.video_cells(name, options, GRID, q, k, text_is_first)
    assert_l2_close(out, exact(q, k, v, visible).flatten(2), q.dtype)
    assert rest == ["ComfyUI's"] * 2


def test_steps_layers_and_precision(monkeypatch):
    seen = []

    def attention(q, k, v, mask, *, precision, **keywords):
        seen.append((mask is not None, precision))
        return spanattn.attention(q, k, v, mask, **keywords)

    monkeypatch.setattr(_video, "attention", attention)
    qkv = CPU.inputs(1, VIDEO, VIDEO, 1, 1, 8)
    calls = [flat_call(*qkv), flat_call(*qkv), flat_call(*qkv, low_precision_attention=False)]
    patcher = patched(Patcher(model_named("WanModel")), "radial", "8bit", dense_steps=1, dense_layers=1)
    for sigma, is_sparse in ((1.0, False), (0.9, False), (0.8, True), (1.0, False)):
        seen.clear()
        patcher.run(calls, sigma)
        assert seen == [(False, "8bit"), (is_sparse, "8bit"), (is_sparse, "full")]


def test_only_the_clone_changes_and_another_node_s_override_gets_what_we_leave():
    original = Patcher(model_named("WanModel"))
    original.model_options["transformer_options"]["optimized_attention_override"] = theirs = lambda *_, **__: "theirs"
    q, k, v = CPU.inputs(1, VIDEO, VIDEO, 1, 1, 8)
    twice = patched(patched(original), "radial")
    assert twice.run([flat_call(q, k, v), flat_call(q, k[:, :9], v[:, :9])])[1] == "theirs"
    assert patched(twice).run([flat_call(*CPU.inputs(1, 4, 4, 1, 1, 512))]) == ["theirs"]
    assert original.model_options == {"transformer_options": {"optimized_attention_override": theirs}}
    assert not original.wrappers


def test_nothing_succeeds_and_does_nothing():
    wan, call = Patcher(model_named("WanModel")), flat_call(*CPU.inputs(1, VIDEO, VIDEO, 1, 1, 8))
    with pytest.raises(ValueError, match="Flux takes only the dense mask"):
        patched(Patcher(model_named("Flux")), "radial")
    with pytest.raises(ValueError, match="radial has no option 'keep'"):
        patched(wan, "radial", mask_options="keep=0.1")
    with pytest.raises(RuntimeError, match="WanModel never called spanattn"):
        patched(wan).run([])
    with pytest.raises(ValueError, match="0 attention layers have the tokens"):
        patched(wan, "radial").run([flat_call(*CPU.inputs(1, VIDEO + 1, VIDEO + 1, 1, 1, 8))])
    with pytest.raises(ValueError, match="dense_layers is 1"):
        patched(wan, "radial", dense_layers=1).run([call])
    with pytest.raises(ValueError, match="reference_latent adds tokens"):
        patched(wan, "radial").run([call], reference_latent=LATENTS)


def test_installing(tmp_path, capsys):
    assert main(["comfyui", str(tmp_path)]) == 2
    assert "has no custom_nodes" in capsys.readouterr().err
    (tmp_path / "custom_nodes").mkdir()
    assert [main(["comfyui", str(tmp_path)]) for _ in range(2)] == [0, 0]
    (path,) = tmp_path.glob("custom_nodes/*/__init__.py")
    (node,) = runpy.run_path(path)["NODE_CLASS_MAPPINGS"].values()
    assert node.INPUT_TYPES()["required"]["mask"][0] == ["dense", "neighborhood", "radial", "tiles", "top_blocks"]
    path.write_text("a user's edit")
    assert main(["comfyui", str(tmp_path)]) == 2
    assert path.read_text() == "a user's edit"
