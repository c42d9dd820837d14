"""LightX2V's sequence-parallel back ends."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

from spanattn import masks
from spanattn.compat._masks import NO_WINDOW, both, flash_band
from spanattn.compat.lightx2v._backends import DenseAttnWeight, _Weightless
from spanattn.compat.lightx2v._video_backends import VideoAttnWeight
from spanattn.distributed import ContextParallel
from spanattn.distributed._weak_group import WeakGroup, read_group
from spanattn.masks import Mask, Values, _integer, _integers

_MASKING_KEYWORDS = ("attn_mask", "cu_seqlens_q", "cu_seqlens_kv")


class _Joined(NamedTuple):
    """A rank's share of the video, beside the text that every rank holds."""

    shard: int
    text: int
    text_is_first: bool
    padding: int = 0  # the last tokens of the text, which are a sequence of their own

    def join(self, video: Tensor, text: Tensor) -> Tensor:
        return torch.cat([text, video] if self.text_is_first else [video, text])

    def split(self, joined: Tensor) -> tuple[Tensor, Tensor]:
        if self.text_is_first:
            return joined[self.text :], joined[: self.text]
        return joined[: self.shard], joined[self.shard :]


def _one_sequence(*tensors: Tensor) -> list[Tensor]:
    if batches := [len(tensor) for tensor in tensors if tensor.dim() == 4 and len(tensor) != 1]:
        raise ValueError(f"the batch has {batches[0]} rows; LightX2V's sequence parallelism takes one")
    return [tensor.flatten(0, -3) for tensor in tensors]


def _padding_of(cu_seqlens: Values | None, video: int, tokens: int, text_is_first: bool) -> int:
    """Two offsets say nothing. Older models give three, of which the second ends the valid text."""
    if cu_seqlens is None or len(cu_seqlens) <= 2:
        return 0
    offsets: list[int] = _integers("cu_seqlens_qkv", cu_seqlens).tolist()
    if text_is_first or len(offsets) > 3 or offsets[0] != 0 or not video <= offsets[1] <= offsets[2] == tokens:
        raise ValueError(f"cu_seqlens_qkv is {offsets}; it may only mark padding at the end of text after the video")
    return tokens - offsets[1]


class RingAttnWeight(_Weightless):
    name = "spanattn_ring"
    strategy: Literal["ring", "ulysses"] = "ring"

    def apply(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        slice_qkv_len: int,
        cu_seqlens_qkv: Values | None,
        attention_module: object = None,
        seq_p_group: dist.ProcessGroup | None = None,
        use_fp8_comm: bool = False,
        use_fp4_comm: bool = False,
        use_tensor_fusion: bool = False,
        enable_head_parallel: bool = False,
        img_first: bool = True,
        q_only_img: bool = False,
        *,
        seq_p_quant_scheme: str | None = None,
        aux_first: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        """`[tokens, H * Dv]`, from this rank's video joined with the text. `slice_qkv_len` tokens are of the first."""
        q, k, v = _one_sequence(q, k, v)
        first, text_is_first = _integer("slice_qkv_len", slice_qkv_len), bool(aux_first or not img_first)
        if not 0 <= first <= len(k):
            raise ValueError(f"slice_qkv_len is {first}; it must be from 0 to the number of keys, {len(k)}")
        text = first if text_is_first else len(k) - first
        quant_scheme = seq_p_quant_scheme or ("fp8" if use_fp8_comm or use_fp4_comm else None)
        layout = _Joined(len(k) - text, text, text_is_first, _padding_of(cu_seqlens_qkv, first, len(k), text_is_first))
        if q_only_img:
            q = layout.join(q, q.new_zeros(text, *q.shape[1:]))
        out = self._attend(q, k, v, layout, not q_only_img, attention_module, seq_p_group, quant_scheme, kwargs)
        return layout.split(out)[0] if q_only_img else out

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
        if (aux_k is None) != (aux_v is None) or (aux_q is not None and aux_k is None):
            raise ValueError("aux_k and aux_v must come together, and aux_q only with them")
        q, k, v = _one_sequence(q, k, v)
        layout = _Joined(len(q), 0 if aux_k is None else aux_k.shape[-3], bool(aux_first))
        if aux_k is not None and aux_v is not None:
            aux = _one_sequence(q.new_zeros(layout.text, *q.shape[1:]) if aux_q is None else aux_q, aux_k, aux_v)
            q, k, v = map(layout.join, (q, k, v), aux)
        keywords, has_aux_q = attention_kwargs or {}, aux_q is not None
        out = self._attend(q, k, v, layout, has_aux_q, attention_module, seq_p_group, quant_scheme, keywords)
        own, shared = layout.split(out)
        return own, shared if has_aux_q else None

    @_disable_dynamo  # compiled code would build a new mask, and so a new context, at every call
    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: _Joined,
        text_has_queries: bool,
        module: object,
        group: dist.ProcessGroup | None,
        quant_scheme: str | None,
        keywords: Mapping[str, Any],
    ) -> Tensor:
        if quant_scheme not in (None, "fp8", "fp4"):
            raise ValueError(f"quant_scheme is {quant_scheme!r}; it must be None, 'fp8' or 'fp4'")
        if given := [name for name in _MASKING_KEYWORDS if keywords.get(name) is not None]:
            raise ValueError(f"attention_kwargs holds {given[0]}; use spanattn.distributed.ContextParallel for masks")
        if module is not None and not isinstance(module, (DenseAttnWeight, VideoAttnWeight)):
            raise ValueError(
                f"attention_module is a {type(module).__name__}; it must be spanattn's dense, neighbourhood or radial "
                "back end. LightX2V's own ulysses takes any other"
            )
        group = read_group(group)
        tokens = layout.shard * dist.get_world_size(group) + layout.text
        pattern = module.pattern(tokens, keywords) if isinstance(module, VideoAttnWeight) else None
        band = flash_band(keywords.get("causal", False), keywords.get("window_size", NO_WINDOW))
        if layout.text and not text_has_queries and (pattern is not None or band is not None):
            raise ValueError("aux_q is absent, so there are fewer queries than keys; that form takes no mask")
        is_lossy = quant_scheme is not None or getattr(module, "precision", None) == "8bit"
        out: Tensor = _context(WeakGroup(group), self.strategy, layout, pattern, band).attention(
            q,
            k,
            v,
            scale=keywords.get("softmax_scale"),
            dropout_p=keywords.get("dropout_p") or keywords.get("drop_rate", 0.0),
            deterministic=keywords.get("deterministic", False),
            precision="8bit" if is_lossy else self.precision,
        )
        return out.flatten(1)


class UlyssesAttnWeight(RingAttnWeight):
    name = "spanattn_ulysses"
    strategy = "ulysses"


@lru_cache(maxsize=16)
def _context(
    group: WeakGroup,
    strategy: Literal["ring", "ulysses"],
    layout: _Joined,
    pattern: Mask | None,
    band: Mask | None,
) -> ContextParallel:
    ranks = group().size()
    video = layout.shard * ranks
    tokens = video + layout.text
    sequences = masks.packed([0, tokens - layout.padding, tokens]) if layout.padding else None
    return ContextParallel(
        tokens,
        both(sequences, both(pattern, band)),
        group=group(),
        strategy=strategy,
        replicated=range(layout.text) if layout.text_is_first else range(video, tokens),
        shard_sizes=[layout.shard] * ranks,
    )
