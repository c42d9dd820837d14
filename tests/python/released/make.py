"""Wrote the files beside it, under spanattn 0.1.0 (commit c8ac549) and torch 2.11. Later versions must load them."""

import pickle
from pathlib import Path

import torch

import spanattn
from spanattn import masks


def build(offsets, lengths):
    """Masks that mean something else, or raise, if they are written so today."""
    return [
        masks.packed(offsets) & masks.causal(),
        masks.padded(lengths) & masks.causal(),
        masks.padded(k_lens=lengths) & masks.causal(),
        masks.window(-1, 3),
        masks.packed(offsets) & masks.packed([0, 7, 12]),
        masks.dense(torch.arange(12) != 1) & (masks.spans([[0, 5]], [[2, 9]], [1]) | masks.blocks([[0, 1], [1, 0]], 6)),
    ]


class Layer(torch.nn.Module):
    def forward(self, q, k, v, offsets, lengths):
        return [spanattn.attention(q, k, v, mask) for mask in build(offsets, lengths)]


if __name__ == "__main__":
    folder, tensors = Path(__file__).parent, (torch.tensor([2, 5, 11]), torch.tensor([9]))
    (folder / "masks.pickle").write_bytes(pickle.dumps((*tensors, build(*tensors))))
    program = torch.export.export(Layer(), (*(torch.zeros(1, 12, 1, 4) for _ in range(3)), *tensors))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "layer.pt2")
