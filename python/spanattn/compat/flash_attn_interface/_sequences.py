"""FlashAttention 3's offsets, used lengths and chunks, as a mask."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from spanattn.compat._masks import Segments, both, chunks, flash_band, flash_packing, gapped
from spanattn.masks import Mask, Values, _lenient


class Sequences(NamedTuple):
    """Under upstream's names."""

    cu_seqlens_q: Values | None = None
    cu_seqlens_k: Values | None = None
    seqused_q: Values | None = None
    seqused_k: Values | None = None

    def mask(self, q: Tensor, k: Tensor, causal: bool, window_size: Sequence[int], chunk: int) -> Mask | None:
        cu_q, cu_k, used_q, used_k = self
        is_whole, band = used_q is None and used_k is None, flash_band(causal, window_size)
        if cu_q is None and cu_k is None:
            if not chunk:
                return band if is_whole else both(_lenient.padded(used_q, used_k), band)
            if not is_whole:
                raise NotImplementedError("attention_chunk with seqused_q or seqused_k needs cu_seqlens_q and _k")
            queries, keys = (Segments.of(q, "tokens", [0, tensor.shape[-3]]) for tensor in (q, k))
            return both(band, chunks(queries, keys, k.shape[-3], chunk))
        if cu_q is None or cu_k is None:
            raise NotImplementedError("only one of cu_seqlens_q and cu_seqlens_k is given; pack both sides or neither")
        if is_whole and not chunk:
            return flash_packing(cu_q, cu_k, causal, window_size)
        queries = Segments.of(q, "cu_seqlens_q", cu_q).ending_at("seqused_q", used_q)
        keys = Segments.of(q, "cu_seqlens_k", cu_k).ending_at("seqused_k", used_k)
        mask = both(gapped(queries, keys), band)
        return both(mask, chunks(queries, keys, k.shape[-3], chunk)) if chunk else mask
