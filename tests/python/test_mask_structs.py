"""What the library is given for a mask whose tensors lie on a GPU. These cases need none."""

from ctypes import addressof, sizeof, string_at
from unittest import mock

import pytest
import torch

from spanattn import masks
from spanattn._runtime import abi
from spanattn._runtime.library import check, library
from spanattn.masks import _lenient, _native_mask
from spanattn.masks._geometry import Extent, Geometry
from spanattn.masks._native_mask import native_as_it_lies, native_mask


def contents(mask):
    terms = string_at(mask.terms, mask.term_count * sizeof(abi.Term))
    return string_at(addressof(mask) + abi.Mask.cu_seqlens_q.offset, sizeof(mask) - abi.Mask.cu_seqlens_q.offset), terms


def test_a_copy_of_an_earlier_struct_points_to_the_new_tensors(monkeypatch):
    def each(step):
        def integers(*shape):
            return torch.zeros(*shape, 2, dtype=torch.int32)[..., 0] if step else torch.zeros(shape, dtype=torch.int64)

        either = masks.spans(integers(3, 2), integers(3, 2), integers(3)) | masks.blocks(integers(2, 2).bool())
        yield masks.packed(integers(4)) & masks.causal()
        yield masks.packed(integers(4), integers(4)) & masks.causal()
        yield _lenient.packed(integers(4)) & masks.causal()
        yield masks.padded(k_lens=integers(4))
        yield masks.padded(q_lens=integers(4))
        yield masks.window(3, step) & either & masks.padded(integers(1)) & masks.dense(integers(5).float())

    monkeypatch.setattr(_native_mask, "_forms", {})
    with mock.patch.object(_native_mask, "_lie_ready", return_value=True) as first_sights:
        for mask in [mask for step in (0, 0, 1, 1) for mask in each(step)]:
            words = native_as_it_lies(mask._terms, torch.device("cpu"))
            assert contents(abi.Mask.from_buffer(words)) == contents(native_mask(Geometry.of(mask._terms)))
    assert first_sights.call_count == 10  # the first two masks have one form


GOOD = masks.packed([0, 4, 9, 12])


@pytest.mark.parametrize(
    ("mask", "value"),
    [
        (GOOD & masks.packed([0, 8, 3]), 3),
        (GOOD & masks.packed([0, 8, 13]), 13),
        (masks.packed([0, 8, 12], [0, 8, 14]) & GOOD, 14),
        (GOOD & masks.packed([2, 8]), 2),
        (_lenient.packed([1, 5]) & masks.packed([2, 8]), 2),
        (_lenient.packed([1, 5]) & _lenient.packed([-1, 8]), -1),
        (masks.packed([0, 8, 7]) & masks.padded([2]), 7),
        (GOOD & masks.padded([13]), 13),
        (GOOD & masks.padded([-3]), -3),
        (masks.padded([13]) & masks.padded([2]), 13),
        (masks.padded([5]) & masks.padded([-2]), -2),
    ],
)
def test_a_bad_value_outlasts_an_intersection(mask, value):
    extent = Extent(1, 12, 12, 1)
    geometry = Geometry.of(mask._terms, extent)
    with pytest.raises(ValueError, match=f" is {value}[; ]"):
        check(library.spanattn_check_mask(native_mask(geometry), abi.Extent(*extent)))


@pytest.mark.parametrize(
    "other", [masks.packed([0, 0, 7], [0, 5, 8]), _lenient.packed([3, 7]), masks.padded([6], [11])]
)
def test_good_values_are_intersected_alike_before_and_after_validation(other):
    extent, terms = Extent(1, 12, 12, 1), (GOOD & other)._terms
    before, after = Geometry.of(terms, extent), Geometry.of(terms, extent, is_validated=True)
    check(library.spanattn_check_mask(native_mask(before), abi.Extent(*extent)))
    assert [offsets.tolist() for offsets in before[:2]] == [offsets.tolist() for offsets in after[:2]]
