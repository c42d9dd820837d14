"""A random call, with any shape, mask and options, beside its plain form."""

import operator
import os
from itertools import pairwise
from unittest import mock

import numpy as np
import torch

import reference
from checks import Trial
from spanattn import masks
from spanattn.masks import _lenient

HEAD_SIZES = [(64, 64), (128, 128), (128, 128), (192, 128), (256, 256), (40, 96), (20, 12), (136, 72), (200, 250)]


def kept_cells(seed, p, sequence, heads, q_len, k_len):
    """`reference.dropout_keeps` for a whole sequence."""
    head, i, j = np.meshgrid(
        *(np.arange(n, dtype=np.uint64) for n in (heads, q_len, k_len)), indexing="ij", sparse=True
    )
    counter = (j // 16 * 4 + j % 8 // 2, i // 16 * 8 + i % 8, head, sequence)
    words = reference.philox(counter, (seed % 2**32, seed // 2**32 % 2**32))
    word = np.choose((2 * (j % 16 // 8) + i % 16 // 8).astype(int), words)
    return torch.from_numpy(np.where(j % 2 == 1, word // 65536, word % 65536) >= round(p * 65536))


class RandomCall:
    def __init__(self, target, rng, is_large=False):
        self.target, self.rng = target, rng
        self.queries, self.keys, self.heads = rng.randint(1, 500), rng.randint(1, 500), rng.choice([2, 4, 6])
        if is_large:
            self.queries, self.keys, self.heads = rng.randint(600, 750), rng.randint(600, 750), 48
        self.options, self.plain_options, self.seed = {}, {}, rng.getrandbits(64) - 2**63
        self.draw_sequences()
        self.draw_patterns()
        if rng.random() < 0.5:
            self.draw_options()
        if rng.random() < 0.25:
            self.options["deterministic"] = True

    def check(self, *others):
        """`others` are more back ends of the target's device, which share the reference's results."""
        rng, shape = self.rng, (self.batch, self.queries, self.keys, self.heads)
        has_float32 = self.target.device == "cpu" or self.target.backend == "triton"
        dtype = rng.choice([torch.bfloat16, torch.float16, *[torch.float32] * has_float32])
        q, k, v = self.target.inputs(*shape, rng.choice([1, 2, self.heads]), *rng.choice(HEAD_SIZES), dtype)
        q = q * rng.choice([1, 4])
        details = {"inside": self.inside, "plain_options": self.plain_options}
        trial, failures = Trial(q, k, v, self.mask, self.visible, **details, **self.options), []
        # No public name takes dropout's seed.
        with mock.patch("torch.randint", return_value=self.target.tensor([self.seed])):
            for target in (self.target, *others):
                try:
                    with mock.patch.dict(os.environ, target.environment):
                        trial.check(target)
                except AssertionError as error:
                    failures.append(f"{target}: {str(error).splitlines()[0]}")
        if failures:
            raise AssertionError(f"{dtype} {q.shape} {v.shape} {list(self.options)}: {failures}")

    def draw_sequences(self):
        rng, sizes = self.rng, (self.queries, self.keys)
        if rng.random() < 0.5:
            self.batch, plain = 1, reference.packed
            layout, bounds = self.draw_packing(rng.randint(2, 6))
            self.sequences = [(0, slice(*a), slice(*b)) for a, b in zip(*map(pairwise, bounds), strict=True)]
        else:
            self.batch = rng.randint(1, 3)
            bounds = [[rng.choice([tokens, rng.randint(0, tokens)]) for _ in range(self.batch)] for tokens in sizes]
            layout, plain = masks.padded(*bounds), reference.padded
            self.sequences = [(row, slice(0, a), slice(0, b)) for row, (a, b) in enumerate(zip(*bounds, strict=True))]
        left, right = rng.choice([None, rng.randint(0, 300)]), rng.choice([None, 0, rng.randint(-20, 100)])
        if left is not None and right is not None:
            right = max(right, -left)
        self.mask, self.visible = (
            layout & masks.window(left, right),
            plain(*bounds, *sizes, reference.window(left, right)),
        )
        self.inside = plain(*bounds, *sizes)

    def draw_packing(self, count):
        bounds = [sorted(self.rng.randint(0, tokens) for _ in range(count)) for tokens in (self.queries, self.keys)]
        return _lenient.packed(*map(self.target.tensor, bounds)), bounds

    def draw_patterns(self):
        rng, sizes = self.rng, (self.queries, self.keys)
        if rng.random() < 0.3:
            block = rng.choice([(128, 128), (64, 64), (48, 20)])
            keep = torch.rand(self.heads, -(-self.queries // block[0]), -(-self.keys // block[1])) < 0.6
            self.restrict(masks.blocks(self.target.tensor(keep), block), reference.blocks(keep, *block, *sizes))
        if rng.random() < 0.2:
            kinds = [rng.randint(0, 3) for _ in range(rng.choice([3, 40]))]
            ranges = [[sorted(rng.randint(0, tokens) for _ in range(2)) for _ in kinds] for tokens in sizes]
            self.restrict(masks.spans(*ranges, kinds), reference.spans(*ranges, kinds, *sizes))
        if rng.random() < 0.3:
            values = self.broadcast_cells()
            visible = values.cpu() < 1
            visible[..., : rng.randint(0, self.keys - 1)] = rng.random() < 0.8
            cells = self.target.tensor(visible)
            if rng.random() < 0.6:
                values = values * rng.choice([0, 1])
                cells = values.masked_fill(~cells, rng.choice([-torch.inf, torch.finfo(values.dtype).min]))
                self.add_to_scores(values)
            self.restrict(masks.dense(cells), visible)

    def draw_options(self):
        rng, target = self.rng, self.target
        if rng.random() < 0.4:
            self.options["bias"] = self.broadcast_cells()
            self.add_to_scores(self.options["bias"])
        if rng.random() < 0.4:
            self.options["softcap"] = self.plain_options["softcap"] = rng.choice([2.0, 30.0])
        if rng.random() < 0.4:
            self.options["sinks"] = self.plain_options["sinks"] = target.randn(rng.randint(1, 3), self.heads)
        if rng.random() < 0.4:
            p = self.options["dropout_p"] = rng.choice([0.1, 0.5])
            kept = self.by_sequence(lambda n, *sizes: kept_cells(self.seed, p, n, self.heads, *sizes))
            self.plain_options["dropout_factor"] = kept / (1 - p)
        if rng.random() < 0.4:
            slopes = self.options["alibi_slopes"] = torch.rand(len(self.sequences), self.heads) / 64
            self.add_to_scores(
                self.by_sequence(lambda n, *sizes: -slopes[n, :, None, None] * reference.offset(*sizes).abs())
            )

    def by_sequence(self, cells_of):
        """`[B, H, Sq, Sk]` from `cells_of(a sequence's index, its queries, its keys)`."""
        cells = torch.zeros(self.batch, self.heads, self.queries, self.keys, dtype=torch.float64)
        for n, (row, queries, keys) in enumerate(self.sequences):
            cells[row, :, queries, keys] = cells_of(n, queries.stop - queries.start, keys.stop - keys.start)
        return self.target.tensor(cells)

    def broadcast_cells(self):
        shape = [self.rng.choice([1, n]) for n in (self.batch, self.heads)]
        shape += [self.rng.choice([1, self.queries, self.queries]), self.keys]
        return self.target.randn(*shape, dtype=self.rng.choice([torch.bfloat16, torch.float16, torch.float32]))

    def restrict(self, mask, visible):
        self.mask, self.visible = self.mask & mask, self.visible & visible

    def add_to_scores(self, values):
        self.plain_options["bias"] = self.plain_options.get("bias", 0) + values.double()


class RandomCallUnderFunction(RandomCall):
    """The same, under a function's bits and, in half of the calls, documents too."""

    def draw_sequences(self):
        self.has_documents = self.rng.random() < 0.5
        if self.has_documents:
            self.keys = self.queries
        super().draw_sequences()

    def draw_packing(self, count):
        offsets = [0, *sorted(self.rng.randint(0, min(self.queries, self.keys)) for _ in range(count))]
        return masks.packed(self.target.tensor(offsets)), [offsets, offsets]

    def draw_patterns(self):
        super().draw_patterns()
        rng, sizes = self.rng, (self.queries, self.keys)
        by_row, by_head, period, slope = (rng.choice(own) for own in ([0, 37], [0, 11], [3, 90, 400], [-1, 0, 2]))
        # The last three have plainer forms, which must still count along the whole tensor.
        function = rng.choice([
            lambda b, h, i, j: (b * by_row + h * by_head + i * slope + j) % period < period * 0.6,
            lambda b, h, i, j: (i - j).abs() <= period + b * by_row,
            lambda b, h, i, j: (i // period == j // period) & (i + by_head >= j),
            lambda b, h, i, j: (j < period) | (i >= j),
        ])  # fmt: skip
        mask = masks.from_function(function, *sizes, self.batch, self.heads, device=self.target.device)
        visible = function(*torch.meshgrid(*map(torch.arange, (self.batch, self.heads, *sizes)), indexing="ij"))
        if self.has_documents:
            ids = (torch.rand(self.batch, self.queries) < rng.choice([0.005, 0.1])).cumsum(1)
            join = rng.choice([operator.and_, operator.or_])
            mask = join(mask, masks.documents(self.target.tensor(ids)))
            visible = join(visible, ids[:, None, :, None] == ids[:, None, None])
        self.restrict(mask, visible)
