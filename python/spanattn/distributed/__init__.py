"""Attention over a sequence that is spread across the ranks of a `torch.distributed` group."""

from spanattn.distributed._context import ContextParallel

__all__ = ["ContextParallel"]
