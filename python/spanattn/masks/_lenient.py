"""Layouts as other libraries mean them, for `compat`: offsets may start past 0, and one-sided lengths never raise."""

from spanattn.masks import packed, padded

__all__ = ["packed", "padded"]
