"""Tiny random models of diffusers. Each function takes a grid of tokens, and gives a model and its inputs."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import diffusers
import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry

import spanattn
from spanattn.compat import _video, sdpa
from spanattn.compat.diffusers import _backend, _stand_ins

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
TEXT = 10


@contextmanager
def counted_calls(counts=True):
    """The key lengths of the calls that reach us. What was registered meanwhile is put back."""
    lengths = []

    def attention(q, k, *arguments, **keywords):
        lengths.append(k.shape[1])
        return spanattn.attention(q, k, *arguments, **keywords)

    with ExitStack() as stack:
        for table in ("_backends", "_constraints", "_supported_arg_names"):
            stack.enter_context(mock.patch.dict(getattr(_AttentionBackendRegistry, table)))
        stack.enter_context(mock.patch.object(_stand_ins.registered, "precision", None))
        for module in (_backend, sdpa, _video):
            stack.enter_context(mock.patch.object(module, "attention", attention if counts else spanattn.attention))
        yield lengths


def inputs_of(grid, batch=2, channels=4):
    return {
        "hidden_states": torch.randn(batch, channels, grid[0], 2 * grid[1], 2 * grid[2]),
        "encoder_hidden_states": torch.randn(batch, TEXT, 8),
        "timestep": torch.full((batch,), 500.0),
    }


def text_mask():
    return torch.arange(TEXT) < torch.tensor([[6], [TEXT]])


WAN = {**HEADS, "in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "num_layers": 2}


def wan(grid):
    return diffusers.WanTransformer3DModel(**WAN).eval(), inputs_of(grid)


def wan_vace(grid):
    model, inputs = diffusers.WanVACETransformer3DModel(**WAN, vace_layers=[0], vace_in_channels=4), inputs_of(grid)
    return model.eval(), inputs | {"control_hidden_states": torch.randn_like(inputs["hidden_states"])}


HUNYUAN = {**HEADS, "in_channels": 4, "out_channels": 4, "num_refiner_layers": 1, "rope_axes_dim": (4, 6, 6)}


def hunyuan(grid):
    sizes = {"num_layers": 1, "num_single_layers": 1, "text_embed_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.HunyuanVideoTransformer3DModel(**HUNYUAN, **sizes, guidance_embeds=False)
    return model.eval(), inputs_of(grid) | {
        "encoder_attention_mask": text_mask(),
        "pooled_projections": torch.randn(2, 8),
    }


def hunyuan_15(grid):
    sizes = {"num_layers": 2, "text_embed_dim": 8, "text_embed_2_dim": 8, "image_embed_dim": 8, "patch_size": 2}
    conditions = {"encoder_hidden_states_2": torch.randn(2, TEXT, 8), "image_embeds": torch.randn(2, 3, 8)}
    conditions |= {"encoder_attention_mask": text_mask(), "encoder_attention_mask_2": text_mask()}
    return diffusers.HunyuanVideo15Transformer3DModel(**HUNYUAN, **sizes).eval(), inputs_of(grid) | conditions


def cogvideox(grid, frames_a_patch=None):
    sizes = {"in_channels": 4, "out_channels": 4, "time_embed_dim": 8, "text_embed_dim": 8, "num_layers": 2}
    model = diffusers.CogVideoXTransformer3DModel(
        **HEADS, **sizes, patch_size_t=frames_a_patch, use_rotary_positional_embeddings=True
    )
    inputs = inputs_of((grid[0] * (frames_a_patch or 1), *grid[1:]))
    return model.eval(), inputs | {"hidden_states": inputs["hidden_states"].transpose(1, 2)}


def mochi(grid):
    sizes = {"num_layers": 2, "pooled_projection_dim": 16, "in_channels": 4, "text_embed_dim": 8, "time_embed_dim": 8}
    model = diffusers.MochiTransformer3DModel(**HEADS, **sizes).eval()
    return model, inputs_of(grid) | {"encoder_attention_mask": text_mask()}


def sd3(grid):
    sizes = {"in_channels": 4, "num_layers": 2, "joint_attention_dim": 8, "caption_projection_dim": 32}
    model, inputs = diffusers.SD3Transformer2DModel(**HEADS, **sizes, pooled_projection_dim=8), inputs_of(grid)
    image = {"hidden_states": inputs["hidden_states"][:, :, 0], "pooled_projections": torch.randn(2, 8)}
    return model.eval(), inputs | image


def cogvideox_15(grid):
    return cogvideox(grid, 2)


MODELS = {build.__name__: build for build in (wan, wan_vace, hunyuan, hunyuan_15, cogvideox, cogvideox_15, mochi, sd3)}
