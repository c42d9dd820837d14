"""LightX2V's sequence-parallel back ends."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from spanattn.compat._masks import NO_WINDOW, both, flash_band
from spanattn.compat.lightx2v._backends import DenseAttnWeight, OriginalNbhdAttnWeight, _Weightless
from spanattn.distributed import ContextParallel
from spanattn.masks import Mask

_MASKING_KEYWORDS = ("attn_mask", "cu_seqlens_q", "cu_seqlens_kv")


class RingAttnWeight(_Weightless):
    name = "spanattn_ring"
    strategy: Literal["ring", "ulysses"] = "ring"

    def apply_new(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        aux_q: Tensor | None = None,
        aux_k: Tensor | None = None,
        aux_v: Tensor | None = None,
        attention_module: object = None,
        seq_p_group: dist.ProcessGroup | None = None,
        prepost_backend: str | None = None,
        a2a_backend: str | None = None,
        quant_scheme: str | None = None,
        tensor_fusion: bool = False,
        head_parallel: bool = False,
        aux_first: bool = False,
        attention_kwargs: Mapping[str, Any] | None = None,
        head_parallel_group_size: int = 1,
    ) -> tuple[Tensor, Tensor | None]:
        """`out` and `aux_out` with flat heads, from equal consecutive shards and the `aux` that every rank holds.

        The arguments that only choose how upstream packs and sends its tensors are not read.
        """
        keywords = attention_kwargs or {}
        if quant_scheme is not None:
            raise ValueError(f"quant_scheme is {quant_scheme!r}; name an 8-bit back end instead, which quantises")
        if given := [name for name in _MASKING_KEYWORDS if keywords.get(name) is not None]:
            raise ValueError(f"attention_kwargs holds {given[0]}; use spanattn.distributed.ContextParallel for masks")
        if attention_module is not None and not isinstance(attention_module, (DenseAttnWeight, OriginalNbhdAttnWeight)):
            raise ValueError(
                f"attention_module is a {type(attention_module).__name__}; "
                "it must be spanattn's dense back end or one of its neighbourhood ones"
            )
        if (aux_k is None) != (aux_v is None) or (aux_q is not None and aux_k is None):
            raise ValueError("aux_k and aux_v must come together, and aux_q only with them")

        q, k, v = (tensor.flatten(0, -3) for tensor in (q, k, v))
        shard, text = len(q), 0
        if aux_k is not None and aux_v is not None:
            text = aux_k.shape[:-2].numel()
            aux = (q.new_zeros(text, *q.shape[1:]) if aux_q is None else aux_q, aux_k, aux_v)
            pairs = [[own, shared.flatten(0, -3)] for own, shared in zip((q, k, v), aux, strict=True)]
            q, k, v = (torch.cat(pair[::-1] if aux_first else pair) for pair in pairs)

        group = dist.group.WORLD if seq_p_group is None else seq_p_group
        tokens = shard * dist.get_world_size(group) + text
        pattern = None
        if isinstance(attention_module, OriginalNbhdAttnWeight):
            pattern = attention_module.pattern(tokens, keywords.get("grid_sizes"))
        band = flash_band(keywords.get("causal", False), keywords.get("window_size", NO_WINDOW))
        if text and aux_q is None and (pattern is not None or band is not None):
            raise ValueError("aux_q is absent, so there are fewer queries than keys; that form takes no mask")
        out = _context(group, self.strategy, shard, text, bool(aux_first), pattern, band).attention(
            q,
            k,
            v,
            scale=keywords.get("softmax_scale"),
            dropout_p=keywords.get("dropout_p") or keywords.get("drop_rate", 0.0),
            deterministic=keywords.get("deterministic", False),
            precision="8bit" if getattr(attention_module, "precision", None) == "8bit" else self.precision,
        )
        out = out.flatten(1)
        own, shared = (out[text:], out[:text]) if aux_first else (out[:shard], out[shard:])
        return own, None if aux_q is None else shared

    apply = apply_new


class UlyssesAttnWeight(RingAttnWeight):
    name = "spanattn_ulysses"
    strategy = "ulysses"


@lru_cache(maxsize=16)
def _context(
    group: dist.ProcessGroup,
    strategy: Literal["ring", "ulysses"],
    shard: int,
    text: int,
    text_is_first: bool,
    pattern: Mask | None,
    band: Mask | None,
) -> ContextParallel:
    video = shard * group.size()
    return ContextParallel(
        video + text,
        both(pattern, band),
        group=group,
        strategy=strategy,
        replicated=range(text) if text_is_first else range(video, video + text),
        shard_sizes=[shard] * group.size(),
    )
