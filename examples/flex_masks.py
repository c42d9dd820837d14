"""Masks as FlexAttention's users write them, for any number of tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Recipe(NamedTuple):
    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    batch: int | None = None
    heads: int | None = None


def document_ids(batch: int, tokens: int, count: int) -> Tensor:
    """Each row has so many documents of random lengths."""
    generator = torch.Generator().manual_seed(0)
    order = torch.rand(batch, tokens, generator=generator).argsort(1)
    return (order < count - 1).cumsum(1)


def recipes(tokens: int, heads: int, device: torch.device | str, batch: int = 2) -> dict[str, Recipe]:
    """`batch` and `heads` are for those that differ by row or head."""
    ids = document_ids(batch, tokens, 16).to(device)
    doc, reach, half, width = ids[0], max(tokens // 32, 4), tokens // 2, max(int(tokens**0.5), 1)
    prefixes = torch.tensor([tokens // (4 + 3 * row) for row in range(batch)], device=device)
    reaches = torch.tensor([reach << head % 4 for head in range(heads)], device=device)

    # The last tokens are drafts, in a tree in which each has two children.
    drafts = min(tokens // 4, 255)
    first_draft = tokens - drafts
    ancestors = torch.eye(drafts, dtype=torch.bool)
    for child in range(1, drafts):
        ancestors[child] |= ancestors[(child - 1) // 2]
    ancestors = ancestors.to(device)

    def tree(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        is_ancestor = ancestors[(i - first_draft).clamp(min=0), (j - first_draft).clamp(min=0)]
        return (j <= i) & ((j < first_draft) | is_ancestor)

    def neighbors(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ((i // width - j // width).abs() <= 6) & ((i % width - j % width).abs() <= 6)

    def block_diffusion(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """A noisy copy of the text, and then a clean one, in blocks of 32."""
        own, other = i % half // 32, j % half // 32
        return (i // 32 == j // 32) | ((own > other) & (j >= half))

    return {
        "documents": Recipe(lambda b, h, i, j: (i >= j) & (doc[i] == doc[j])),
        "prefix-lm": Recipe(lambda b, h, i, j: (i >= j) | (j < tokens // 4)),
        "sliding": Recipe(lambda b, h, i, j: (i >= j) & (i - j < reach)),
        "dilated": Recipe(lambda b, h, i, j: ((i - j).abs() <= 2 * reach) & ((i - j) % 2 == 0)),
        "neighbors-2d": Recipe(neighbors),
        "block-diffusion": Recipe(block_diffusion),
        "shared-prefix": Recipe(lambda b, h, i, j: (i >= j) & ((doc[i] == doc[j]) | (j < reach))),
        "tree": Recipe(tree),
        "by-head": Recipe(lambda b, h, i, j: (i >= j) & (i - j < reaches[h]), heads=heads),
        "by-row": Recipe(lambda b, h, i, j: (ids[b, i] == ids[b, j]) & ((i >= j) | (j < prefixes[b])), batch=batch),
    }
