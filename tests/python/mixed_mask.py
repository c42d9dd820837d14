"""One mask that needs every stage of the planner."""

import torch

from spanattn import masks


def mixed_mask(device, tokens):
    """A function that makes the mask anew, without plans, from the same tensors on that device."""
    blocks, step = torch.arange(-(-tokens // 128)), tokens // 43
    keep = ((blocks[:, None] + blocks) % 3 > 0).to(device)
    offsets = torch.tensor([0, tokens // 3, tokens - tokens // 30], device=device)
    ranges = torch.tensor([[n * step, n * step + tokens // 30] for n in range(40)], device=device)
    return lambda: masks.packed(offsets) & masks.causal() & (masks.blocks(keep) | masks.spans(ranges, ranges))
