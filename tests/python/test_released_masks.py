"""Masks that spanattn 0.1.0 pickled or exported keep the meaning that they had there."""

import pickle
from pathlib import Path

import pytest
import torch

import reference
from checks import Expected, differentiate

FILES = Path(__file__).parent / "released"


def cells(offsets, lengths):
    """Of the masks in released/make.py."""
    packing, halves = (offsets, offsets, 12, 12), ([0, 7, 12], [0, 7, 12], 12, 12)
    either = reference.spans([[0, 5]], [[2, 9]], [1], 12, 12) | reference.blocks(~torch.eye(2).bool(), 6, 6, 12, 12)
    return [
        reference.packed(*packing, reference.causal),
        reference.padded(lengths, [12], 12, 12, reference.causal),
        reference.padded([12], lengths, 12, 12, reference.causal),
        reference.window(-1, 3)(12, 12),
        reference.packed(*packing) & reference.packed(*halves),
        either & (torch.arange(12) != 1),
    ]


def test_pickles(target):
    offsets, lengths, loaded = pickle.loads((FILES / "masks.pickle").read_bytes())
    for _ in range(2):
        for mask, visible in zip(loaded, cells(offsets.tolist(), lengths.tolist()), strict=True):
            target.check(*target.inputs(1, 12, 12), mask, visible)
        offsets.numpy()[:], lengths.numpy()[:] = [1, 8, 12], 4


@pytest.mark.parametrize("number", range(6))
def test_an_exported_program(number):
    layer = torch.export.load(FILES / "layer.pt2").module()
    q, k, v, dout = torch.randn(4, 1, 12, 1, 4)
    offsets, lengths = [1, 8, 12], [4]
    expected = Expected(q, k, v, cells(offsets, lengths)[number], dout)

    def function(*qkv):
        return layer(*qkv, torch.tensor(offsets), torch.tensor(lengths))[number], expected.exact.lse

    expected.assert_matches(differentiate(function, q, k, v, dout))
