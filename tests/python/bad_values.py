"""Calls with one bad value each, the message that names it, and the queries that it must spoil."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from spanattn import masks

TOKENS = 512


class Case(NamedTuple):
    """`arguments(tensor, value)` are attention's, with `value` in its place. `spoiled` indexes `[batch, queries]`."""

    arguments: Callable
    good: object
    bad: object
    message: str
    spoiled: tuple
    batch: int = 1
    queries: int = TOKENS
    keys: tuple = (1, TOKENS)  # or pages and their size

    def inputs(self, target):
        return target.randn(self.batch, self.queries, 4, 64), *target.randn(2, *self.keys, 2, 64)

    def spoiled_rows(self, device):
        rows = torch.zeros(self.batch, self.queries, dtype=torch.bool, device=device)
        rows[self.spoiled] = True
        return rows


def _packed(tensor, offsets):
    return {"mask": masks.packed(tensor(offsets)) & masks.causal()}


def _key_offsets(tensor, offsets):
    return {"mask": masks.packed(tensor([0, 100, 200, 300, 512]), tensor(offsets))}


def _key_lengths(tensor, lengths):
    return {"mask": masks.padded(k_lens=tensor(lengths))}


def _query_lengths(tensor, lengths):
    return {"mask": masks.padded(tensor(lengths), tensor([32, 9]))}


def _span(tensor, span):
    q_range, k_range, kind = span
    return {"mask": masks.spans(tensor([[0, 100], q_range]), tensor([[0, 100], k_range]), tensor([0, kind]))}


def _pages(tensor, row):
    return {"mask": masks.padded(k_lens=tensor([20, 17])), "page_table": tensor([[0, 1, -1], row])}


def _slots(tensor, first):
    return {**_pages(tensor, [2, 3, 4]), "first_slots": tensor([0, first])}


def _packed_pages(tensor, page):
    mask = masks.packed(tensor([0, 1, 71, 72]), tensor([0, 30, 110, 111])) & masks.causal()
    return {"mask": mask, "page_table": tensor([[0, 1, 9, 9, 9], [2, 3, 4, page, 1], [0, 9, 9, 9, 9]])}


def _window(tensor, lengths):
    return {"mask": masks.padded(k_lens=tensor(lengths)) & masks.window(4, 0), "page_table": tensor([[-1, 1], [-1, 3]])}


_WHOLE, _SPAN = [0, 300, 512], ([100, 300], [100, 512], 1)
_TAIL, _MIDDLE = (0, slice(300, None)), (0, slice(100, 300))
_ROWS, _CACHE = {"batch": 2, "queries": 1, "keys": (2, 32)}, {"batch": 2, "queries": 1, "keys": (5, 16)}

CASES = {
    "offset past the end": Case(_packed, _WHOLE, [0, 300, 900], r"cu_seqlens_q\[2\] is 900; .* queries, 512", _TAIL),
    "falling offset": Case(_packed, _WHOLE, [0, 300, 100], r"cu_seqlens_q\[2\] is 100 after 300", _TAIL),
    "lengths as offsets": Case(_packed, [0, 512], [300, 112], r"cu_seqlens_q\[0\] is 300; .* start at 0", (0,)),
    "key offset": Case(_key_offsets, [0, 9, 50, 60, 99], [0, 9, -4, 60, 99], r"cu_seqlens_k\[2\] is -4", _MIDDLE),
    "negative length": Case(_key_lengths, [5, 32], [-3, 32], r"k_lens\[0\] is -3", (0,), **_ROWS),
    "long length": Case(_key_lengths, [5, 32], [5, 40], r"k_lens\[1\] is 40; .* keys, 32", (1,), **_ROWS),
    "huge length": Case(_query_lengths, [70, 9], [70, 2**32 + 9], r"q_lens\[1\] is 4294967305", (1,), 2, 70, (2, 32)),
    "reversed span": Case(_span, _SPAN, ([300, 100], [100, 512], 1), r"q_ranges\[1\] is \[300, 100\)", _MIDDLE),
    "long span": Case(_span, _SPAN, ([100, 300], [100, 513], 1), r"k_ranges\[1\] is \[100, 513\)", _MIDDLE),
    "lost span": Case(_span, _SPAN, ([600, 700], [100, 512], 1), r"q_ranges\[1\] is \[600, 700\)", (0,)),
    "kind": Case(_span, _SPAN, ([100, 300], [100, 512], 5), r"kinds\[1\] is 5", _MIDDLE),
    "page 99": Case(_pages, [2, 3, 99], [2, 99, 3], r"page_table\[1, 1\] is 99 .* pages 0 to 4", (1,), **_CACHE),
    "page -1": Case(_pages, [2, 3, -1], [-1, 3, 2], r"page_table\[1, 0\] is -1", (1,), **_CACHE),
    "first slot": Case(_slots, 31, -1, r"first_slots\[1\] is -1", (1,), **_CACHE),
    "no room": Case(_slots, 31, 32, "sequence 1 needs 17 slots from .* 32, .* is 48", (1,), **_CACHE),
    "packed page": Case(
        _packed_pages, 0, 2**32, r"page_table\[1, 3\] is 4294967296", (0, slice(1, 71)), 1, 72, (5, 16)
    ),
    "page in a window": Case(_window, [21, 32], [21, 20], r"page_table\[1, 0\] is -1", (1,), **_CACHE),
}

# One token for each of two sequences, in four pages of 16 and with 40 rotary positions.
GOOD_APPEND = {"lengths": [3, 16], "page_table": [[0, -1], [2, 3]], "positions": [3, 16]}
APPENDS = {
    "full": ({"lengths": [3, 32]}, "sequence 1 needs 33 slots"),
    "negative": ({"lengths": [3, -1]}, r"lengths\[1\] is -1"),
    "page -1": ({"page_table": [[0, -1], [2, -1]]}, r"page_table\[1, 1\] is -1"),
    "position": ({"positions": [3, 40]}, r"positions\[1\] is 40"),
}

WITH_GRADIENTS = ["offset past the end", "falling offset", "negative length", "long span"]


def assert_spoiled(result, clean, rows):
    assert result[rows].isnan().all()
    assert not clean.isnan().any()
    # A bad length moves the cuts between blocks, and with them the order of the others' sums.
    torch.testing.assert_close(result[~rows], clean[~rows], rtol=0, atol=2e-3)


def assert_gradients_spoiled(gradients, clean, name):
    case, device = CASES[name], clean[0].device
    assert_spoiled(gradients[0], clean[0], case.spoiled_rows(device))
    for gradient, expected in zip(gradients[1:], clean[1:], strict=True):
        if name == "long span":  # NaN may reach the other keys of its sequence too
            assert gradient[0, 100:].isnan().all()
            continue
        keys = torch.zeros(case.keys, dtype=torch.bool, device=device)
        keys[case.spoiled] = True
        assert_spoiled(gradient, expected, keys)
