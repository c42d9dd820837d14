"""What the attention layers of two public models see. They are kept in build/, so that each is downloaded once."""

import os
from functools import cache
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
LAYERS = range(12)
TOKENS = 1024


def kept(capture):
    @cache
    def load():
        file = ROOT / "build" / f"{capture.__name__}.pt"
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            torch.save(capture(), partial := file.with_suffix(f".{os.getpid()}"))
            partial.rename(file)  # another process may be looking for it
        return torch.load(file, mmap=True)

    return load


@kept
def gpt2_activations():
    """By layer, q, k, v and dout as it learns from this project's licence: bfloat16, `[1, tokens, 12, 64]`."""
    from transformers import AutoTokenizer, GPT2LMHeadModel

    name = "openai-community/gpt2"
    model, text = GPT2LMHeadModel.from_pretrained(name), " ".join((ROOT / "LICENSE").read_text().split())
    ids = AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    projections, outs = [], []
    for layer in LAYERS:
        attention = model.transformer.h[layer].attn
        attention.c_attn.register_forward_hook(lambda _module, _inputs, qkv: projections.append(qkv))
        attention.c_proj.register_forward_pre_hook(lambda _module, inputs: outs.append(inputs[0]))
    douts = torch.autograd.grad(model(ids, labels=ids).loss, outs)
    return {
        layer: [tensor.detach().unflatten(-1, (12, 64)).bfloat16() for tensor in (*qkv.chunk(3, -1), dout)]
        for layer, qkv, dout in zip(LAYERS, projections, douts, strict=True)
    }


@kept
def dinov2_activations():
    """By layer, q, k and v for a photograph that matplotlib ships: bfloat16, `[1, 1370, 6, 64]`."""
    from matplotlib import cbook, image
    from transformers import AttentionInterface, AutoModel

    captured = []

    def capture(_module, *qkv_and_mask, **_):
        captured.append([tensor.transpose(1, 2).bfloat16() for tensor in qkv_and_mask[:3]])
        return torch.nn.functional.scaled_dot_product_attention(*qkv_and_mask[:3]).transpose(1, 2).contiguous(), None

    AttentionInterface.register("capture", capture)
    photograph = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    pixels = torch.nn.functional.interpolate(photograph.permute(2, 0, 1)[None] / 255, (518, 518), mode="bicubic")
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="capture", dtype=torch.float32)
    with torch.no_grad():
        model((pixels - 0.45) / 0.225)
    return dict(enumerate(captured))
