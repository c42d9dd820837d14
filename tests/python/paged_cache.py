"""Paged caches that hold known keys among NaN, garbage and guard bytes. Nothing here imports the package."""

import math
from itertools import accumulate

import torch

import reference

GARBAGE = [-1, 2**31 - 1, -(2**31), 10**6]
GUARD = 7.0


class Cache:
    """Sequences of these lengths, with unit-normal keys. A `page_size` of None is one page each, and no table.

    `keys` and `values` are the plain `[sequences, capacity, heads, size]`. `room` more keys each have pages.
    """

    def __init__(
        self, target, lengths, page_size, key_heads=2, size=32, value_size=None, *, first=None, room=0, dtype=None
    ):
        self.target, self.lengths, self.first = target, list(lengths), first
        self._first = first or [0] * len(lengths)
        ends = [start + length + room for start, length in zip(self._first, lengths, strict=True)]
        self.page_size = page_size or max(ends) + 3
        used = [math.ceil(end / self.page_size) for end in ends]
        if page_size is None:
            self.table, self._pages, count = None, torch.arange(len(lengths))[:, None], len(lengths)
        else:
            count, columns = sum(used) + 2, max(used) + 1
            self._pages = torch.tensor(GARBAGE)[torch.randint(len(GARBAGE), (len(lengths), columns))]
            self._pages[torch.arange(columns) < torch.tensor(used)[:, None]] = torch.randperm(count)[: sum(used)]
            self.table = self._pages.to(target.device, torch.int32)
        self.capacity = self._pages.shape[1] * self.page_size

        sizes = (size, value_size or size)
        self.keys, self.values = (
            torch.randn(len(lengths), self.capacity, key_heads, n, device=target.device).to(dtype or target.dtype)
            for n in sizes
        )
        # A page of guard on either side.
        self.memory = [self.keys.new_full((count + 2, self.page_size, key_heads, n), GUARD) for n in sizes]
        self.k, self.v = (memory[1:-1].fill_(math.nan) for memory in self.memory)
        self.store(self.lengths)

    @property
    def arguments(self):
        return {"page_table": self.table, "first_slots": self.first and self.target.tensor(self.first, torch.int32)}

    def store(self, lengths, memory=None):
        """Copies so many of the plain keys and values into their slots, here or in a copy of `memory`."""
        sequence, key = (torch.arange(self.capacity) < torch.tensor(lengths)[:, None]).nonzero().unbind(1)
        slot = torch.tensor(self._first)[sequence] + key
        page = self._pages[sequence, slot // self.page_size]
        for cache, plain in zip(memory or self.memory, (self.keys, self.values), strict=True):
            cache[page + 1, slot % self.page_size] = plain[sequence, key]

    def next_tokens(self, counts):
        """The plain keys and values that follow each sequence's, end to end."""
        return [
            torch.cat(
                [row[begin : begin + count] for row, begin, count in zip(plain, self.lengths, counts, strict=True)]
            )
            for plain in (self.keys, self.values)
        ]

    def next_batch(self, count):
        return [tensor.unflatten(0, (-1, count)) for tensor in self.next_tokens([count] * len(self.lengths))]

    def memory_after(self, counts):
        memory = [tensor.clone() for tensor in self.memory]
        self.store([length + count for length, count in zip(self.lengths, counts, strict=True)], memory)
        return memory

    def move_rows(self, rows):
        """Gives sequence s of an unpaged cache the row `rows[s]`."""
        self._pages = torch.tensor(rows)[:, None]
        for cache in (self.k, self.v):
            cache.fill_(math.nan)
        self.store(self.lengths)

    def packed(self):
        """The cumulative lengths, and the plain keys and values end to end."""
        tensors = [
            torch.cat([*(row[:n] for row, n in zip(plain, self.lengths, strict=True))])
            for plain in (self.keys, self.values)
        ]
        return cumulative(self.lengths), *tensors

    def visible(self, queries, rule=reference.everything, q_lens=None):
        return reference.padded(q_lens or [queries] * len(self.lengths), self.lengths, queries, self.capacity, rule)


def cumulative(lengths):
    return list(accumulate(lengths, initial=0))


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        assert torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def rotary_tables(target, positions, pairs, dtype=None):
    angles = torch.randn(positions, pairs, device=target.device) * 3
    return angles.cos().to(dtype or target.dtype), angles.sin().to(dtype or target.dtype)


def rotated(tensor, cos, sin, interleaved):
    """In float64, as complex numbers. `cos` and `sin` have a row for each token of `[..., heads, size]`."""
    pair, result = torch.arange(cos.shape[-1]), tensor.double().clone()
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    turned = (
        torch.complex(result[..., real], result[..., imaginary])
        * torch.complex(cos.double(), sin.double())[..., None, :]
    )
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result
