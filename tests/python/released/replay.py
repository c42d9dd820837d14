"""Runs the stored files: under the release to record its results, and under today's code to compare with them."""

import pickle
from pathlib import Path

import torch

import spanattn

FOLDER = Path(__file__).parent
TOKENS = 12
BLOCK = 128  # of a neighborhood


def waves(*shape, rate):
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square() * rate).sin().float().view(shape)


def tokens_of(batch, tokens):
    """q, k and v, with grouped heads."""
    return [waves(batch, tokens, heads, 2, rate=rate) for heads, rate in ((2, 0.7), (1, 1.1), (1, 1.3))]


def in_one_row(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def with_gradients(results, leaves):
    weights = [waves(*result.shape, rate=1.7).to(result.dtype) for result in results]
    gradients = torch.autograd.grad(results, leaves, weights, retain_graph=True, materialize_grads=True)
    return in_one_row([*results, *gradients])


def attend_by_blocks(q, k, v, mask):
    """Each token stands for a block of a video's."""
    results = spanattn.attention(*(t.repeat_interleave(BLOCK, 1) for t in (q, k, v)), mask, return_lse=True)
    return [result[:, ::BLOCK] for result in results]


def load_program(name):
    return torch.export.load(FOLDER / f"{name}.pt2").module()


def train(program, inputs):
    """Each case's results, with the gradients of every input that takes one."""
    inputs = {name: tensor.detach().requires_grad_(tensor.requires_grad) for name, tensor in inputs.items()}
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    torch.manual_seed(0)  # for dropout
    return {name: with_gradients(results, leaves) for name, results in program(**inputs).items()}


@torch.no_grad()
def infer(program, inputs):
    """Each case's results, and what has become of the caches."""
    inputs = {name: tensor.clone() for name, tensor in inputs.items()}
    torch.manual_seed(0)
    cases = {**program(**inputs), **{name: [tensor] for name, tensor in inputs.items() if name.endswith("cache")}}
    return {name: in_one_row(results) for name, results in cases.items()}


def load_masks():
    """The masks, and the tensors that some of them were built from."""
    return pickle.loads((FOLDER / "masks.pickle").read_bytes())


def use_masks(masks):
    cases = {}
    for name, mask in masks.items():
        leaves = [tensor.requires_grad_() for tensor in tokens_of(1, TOKENS)]
        is_video = name.startswith("neighborhood")
        results = attend_by_blocks(*leaves, mask) if is_video else spanattn.attention(*leaves, mask, return_lse=True)
        cases[name] = with_gradients(results, leaves)
    return cases
