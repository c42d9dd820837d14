"""The q, k, v and dout of GPT-2's attention layers, as it learns from this project's licence."""

from functools import cache
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
KEPT = ROOT / "build" / "gpt2-activations.pt"  # so that the model is downloaded once
LAYERS = (0, 2, 4, 11)
TOKENS = 1024


@cache
def gpt2_activations():
    """By layer: bfloat16, `[1, tokens, 12, 64]`."""
    if not KEPT.exists():
        KEPT.parent.mkdir(exist_ok=True)
        torch.save(capture(), KEPT)
    return torch.load(KEPT)


def capture(layers=LAYERS):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    name = "openai-community/gpt2"
    model, text = GPT2LMHeadModel.from_pretrained(name), " ".join((ROOT / "LICENSE").read_text().split())
    ids = AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    projections, outs = [], []
    for layer in layers:
        attention = model.transformer.h[layer].attn
        attention.c_attn.register_forward_hook(lambda _module, _inputs, qkv: projections.append(qkv))
        attention.c_proj.register_forward_pre_hook(lambda _module, inputs: outs.append(inputs[0]))
    douts = torch.autograd.grad(model(ids, labels=ids).loss, outs)
    return {
        layer: [tensor.detach().unflatten(-1, (12, 64)).bfloat16() for tensor in (*qkv.chunk(3, -1), dout)]
        for layer, qkv, dout in zip(layers, projections, douts, strict=True)
    }
