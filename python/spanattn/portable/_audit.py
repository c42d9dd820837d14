"""An attention call's bad values and the tokens that they affect, as `src/core/audit.hpp` finds them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn._runtime.key_sources import Pages
from spanattn.masks._geometry import Extent, Geometry, Part
from spanattn.masks._raster import evaluate, map_of
from spanattn.masks._terms import BAND, INDICES, SKIPS_EXCESS, SPANS, TOP_LEFT, Term
from spanattn.portable._findings import Finding, any_of, of_offsets, of_pages, of_slots, outside, rising

_FAR = 1 << 40  # past any token, and safe to add to
_HIGHEST_KIND = 3


class Audit:
    """Nothing here waits for the device. `q` and `k` have a batch axis, unless `k` is a cache of `pages`."""

    def __init__(self, q: Tensor, k: Tensor, geometry: Geometry, pages: Pages | None = None) -> None:
        self.findings: list[Finding] = []
        self._geometry, self._device = geometry, q.device
        keys = k.shape[1] if pages is None else pages.keys(k, is_packed=geometry.k_offsets is not None)
        part = geometry.part or Part.all_of(Extent(q.shape[0], q.shape[1], keys, q.shape[2]))
        self._whole = part.whole
        # For queries and keys: the call's tokens on the whole axis, and booleans that broadcast to [batch, tokens].
        axes = (part.queries, part.keys) if pages is None else (part.queries,)
        tokens = {axis: torch.arange(axis.start, axis.stop, device=q.device) for axis in set(axes)}
        self._tokens = [tokens[axis] for axis in axes]
        if geometry.q_offsets is not None and geometry.k_offsets is not None:
            self._add_packed(geometry.q_offsets, geometry.k_offsets, k, pages)
        else:
            self.spoiled = [tokens < 0 for tokens in self._tokens]
            self._add_padded(k, pages)
        for term in geometry.program:
            if term.kind == SPANS:
                self._add_spans(term)
            elif term.kind == INDICES and term.numbers[0] != SKIPS_EXCESS and map_of(term).numel():
                highest = map_of(term).amax((2, 3)).long()
                self.findings.append(Finding("no key", "indices", keys <= highest.T, keys, highest.T))
                self._spoil(0, highest >= keys)

    def spoil(self, of_queries: Sequence[Tensor | None], of_keys: Sequence[Tensor] = ()) -> None:
        """Overwrites the affected tokens with NaN, in tensors that are `[batch, tokens, ...]`."""
        for is_spoiled, tensors in zip(self.spoiled, (of_queries, of_keys), strict=False):
            for tensor in tensors:
                if tensor is not None:
                    tensor.masked_fill_(is_spoiled[(..., *[None] * (tensor.dim() - 2))], torch.nan)

    def _add_packed(self, q_offsets: Tensor, k_offsets: Tensor, k: Tensor, pages: Pages | None) -> None:
        sides = (("cu_seqlens_q", q_offsets, self._whole.queries), ("cu_seqlens_k", k_offsets, self._whole.keys))
        # Each check takes several launches, and self-attention's second side can show nothing new.
        distinct = sides[:1] if q_offsets is k_offsets and self._whole.queries == self._whole.keys else sides
        findings = [finding for side in distinct for finding in of_offsets(*side, self._geometry.starts_at_zero)]
        self.findings += findings
        offsets = [rising(*side[1:]) for side in distinct] * 2
        # Offset n ends stretch n and begins the next; the first and last stretches lie outside every sequence.
        is_bad = any_of(findings)
        is_bad = pad(is_bad, (0, 1)) | pad(is_bad, (1, 0))
        if pages is not None:
            is_bad |= pad(self._add_cache(offsets[0].diff(), offsets[1].diff(), k, pages), (1, 1))
        is_alike = len(distinct) == 1 and self._tokens[0] is self._tokens[-1]
        own = self._tokens[:1] if is_alike else self._tokens
        spoiled = [is_bad[torch.searchsorted(offsets[side], tokens, right=True)] for side, tokens in enumerate(own)]
        self.spoiled = spoiled * len(self._tokens) if is_alike else spoiled

    def _add_padded(self, k: Tensor, pages: Pages | None) -> None:
        sides = (
            ("q_lens", self._geometry.q_lengths, self._whole.queries),
            ("k_lens", self._geometry.k_lengths, self._whole.keys),
        )
        self.findings += [outside(name, given, limit) for name, given, limit in sides if given is not None]
        if pages is not None:
            queries, keys = (
                torch.full((self._whole.batch,), limit, device=self._device)
                if given is None
                else given.long().clamp(0, limit)
                for _, given, limit in sides
            )
            self._add_cache(queries, keys, k, pages)
        if self.findings:
            for side in range(len(self._tokens)):
                self._spoil(side, any_of(self.findings)[:, None])

    def _add_cache(self, queries: Tensor, keys: Tensor, k: Tensor, pages: Pages) -> Tensor:
        """From each sequence's lengths, whether it is at fault."""
        if not (capacity := pages.capacity(k)):
            return keys < 0
        findings, first = of_slots("k", pages.first_slots, keys, capacity)
        if pages.table is not None:
            findings.append(of_pages("k", k, pages.table, first + self._first_seen(queries, keys), first + keys))
        self.findings += findings
        return any_of(findings)

    def _first_seen(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The first key that the bands over the whole mask show to a query, or the number of keys if they show none."""
        anything = torch.full_like(keys, -_FAR), torch.full_like(keys, _FAR)

        def diagonals(_: int, term: Term) -> tuple[Tensor, Tensor]:
            if term.kind != BAND:
                return anything
            *bounds, align = term.numbers
            shift = torch.zeros_like(keys) if align == TOP_LEFT else keys - queries
            lower, upper = (shift + max(-_FAR, min(bound, _FAR)) for bound in bounds)
            return lower, upper

        lower, upper = anything
        if program := self._geometry.program:
            lower, upper = evaluate(
                program, diagonals, lambda a, b: (a[0].maximum(b[0]), a[1].minimum(b[1])), lambda *_: anything
            )
        return torch.where((queries > 0) & (lower <= upper) & (queries + upper > 0), lower.clamp(min=0), keys)

    def _add_spans(self, term: Term) -> None:
        q_ranges, k_ranges, kinds = term.tensors
        assert q_ranges is not None
        assert k_ranges is not None
        if not len(q_ranges):
            return
        findings = []
        for name, ranges, limit in (
            ("q_ranges", q_ranges, self._whole.queries),
            ("k_ranges", k_ranges, self._whole.keys),
        ):
            begin, end = ranges.long().unbind(1)
            findings.append(Finding("bad range", name, (begin < 0) | (end < begin) | (end > limit), limit, begin, end))
        if kinds is not None:
            findings.append(outside("kinds", kinds, _HIGHEST_KIND))
        self.findings += findings
        is_bad = any_of(findings)
        for side, tokens in enumerate(self._tokens):
            _, _, is_own_fault, limit, *_ = findings[side]
            begin, end = (q_ranges, k_ranges)[side].long().clamp(0, limit).aminmax(dim=1)
            # A bad range without tokens between its ends could have meant any.
            is_anywhere = (is_own_fault & (begin == end)).any()
            is_unused = ~is_bad | (begin == end)
            lowest, highest = begin.masked_fill(is_unused, limit).min(), end.masked_fill(is_unused, 0).max()
            self._spoil(side, is_anywhere | ((tokens >= lowest) & (tokens < highest)))

    def _spoil(self, side: int, is_spoiled: Tensor) -> None:
        self.spoiled[side] = self.spoiled[side] | is_spoiled
