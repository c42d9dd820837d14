"""Masks that are moved, taken apart, and passed to exported programs."""

import io

import pytest
import torch
from torch.utils import _pytree as pytree

import spanattn
from spanattn import masks


def test_moving_a_mask(target):
    offsets = torch.tensor([0, 3, 9])
    mask = masks.packed(offsets) & masks.blocks([[1, 0], [1, 1]], 5)
    moved, inputs = mask.to(target.device), target.inputs(1, 9, 9)
    assert {leaf.device for leaf in pytree.tree_leaves(moved)} == {inputs[0].device}
    assert moved.to(target.device) is moved
    before = target.attention(*inputs, mask)
    offsets[1] = 6
    assert torch.equal(
        target.attention(*inputs, moved), target.attention(*inputs, mask) if target.device == "cpu" else before
    )


def test_only_the_tensors_that_stay_are_still_followed():
    stays, moves = torch.tensor([0, 9], device="meta"), torch.ones(9, dtype=torch.bool).expand(9, 9)
    moved = (masks.packed(stays) & masks.dense(moves)).to("meta")
    offsets, keep = pytree.tree_leaves(moved)
    assert (offsets is stays, keep.is_meta, keep.stride()) == (True, True, (0, 1))
    offsets_copy, same_keep = pytree.tree_leaves(moved.frozen())
    assert (offsets_copy is stays, same_keep is keep) == (False, True)
    with pytest.raises(TypeError, match=r"^device is a dtype"):
        moved.to(torch.float16)


def test_a_mask_follows_the_leaves_that_it_is_rebuilt_from():
    leaves, structure = pytree.tree_flatten(masks.packed([0, 3, 9]) & masks.causal())
    assert [leaf.tolist() for leaf in leaves] == [[0, 3, 9]]
    offsets, q = torch.tensor([0, 1, 9]), torch.randn(9, 2, 8)
    rebuilt = pytree.tree_unflatten([offsets], structure)
    for middle in (5, 7):
        offsets.numpy()[1] = middle
        expected = spanattn.attention(q, q, q, masks.packed([0, middle, 9]) & masks.causal())
        assert torch.equal(spanattn.attention(q, q, q, rebuilt), expected)


def test_a_frozen_mask_that_is_put_together_unchanged_keeps_its_plans():
    mask = masks.packed(torch.tensor([0, 3, 9])).frozen()
    assert pytree.tree_map(lambda leaf: leaf, {"mask": mask})["mask"] is mask


def test_leaves_may_be_anything():
    mask = masks.padded([1], [2]) & masks.dense([True])
    assert pytree.tree_flatten(pytree.tree_map(lambda _: None, mask)) == ([None] * 3, pytree.tree_structure(mask))


class Layer(torch.nn.Module):
    def forward(self, q, mask):
        return spanattn.attention(q, q, q, mask)


def test_a_functions_mask_is_stored_with_a_program():
    q, doc = torch.randn(200, 2, 8), torch.arange(200) // 70
    for function in (lambda b, h, i, j: doc[i] == doc[j], lambda b, h, i, j: (i + j) % 3 > h):
        mask = masks.from_function(function, 200, 200, heads=2)
        torch.export.save(torch.export.export(Layer(), (q, mask)), file := io.BytesIO())
        assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(q, mask), Layer()(q, mask))


@pytest.mark.parametrize("strict", [False, True])
def test_a_mask_is_an_input_of_an_exported_program(strict):
    def build(offsets, keep):
        return masks.packed(torch.tensor(offsets)) & masks.causal() & masks.dense(torch.tensor(keep))

    tokens, sequences = torch.export.Dim("tokens", max=1 << 20), torch.export.Dim("sequences")
    example = (torch.randn(4, 2, 8), build([0, 1, 4], [True] * 4))
    shapes = ({0: tokens}, [{0: sequences}, {0: tokens}])
    torch.export.save(torch.export.export(Layer(), example, dynamic_shapes=shapes, strict=strict), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    q, mask = torch.randn(6, 2, 8), build([0, 2, 3, 6], [True, True, True, False, True, True])
    for given in (mask, mask.frozen()):
        assert torch.equal(program(q, given), Layer()(q, mask))
    other = masks.packed([0, 2, 6], [0, 3, 6]) & masks.causal() & masks.dense([True] * 6)
    with pytest.raises((ValueError, RuntimeError), match="spec"):
        program(q, other)
