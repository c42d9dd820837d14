"""Layouts as other libraries mean them, for `compat`: offsets may start past 0, and one-sided lengths never raise."""

from spanattn.masks import Mask, Values, _packed, _padded
from spanattn.masks._terms import LENIENT


def packed(cu_seqlens_q: Values, cu_seqlens_k: Values | None = None) -> Mask:
    return _packed(cu_seqlens_q, cu_seqlens_k, LENIENT)


def padded(q_lens: Values | None = None, k_lens: Values | None = None) -> Mask:
    return _padded(q_lens, k_lens, LENIENT)
