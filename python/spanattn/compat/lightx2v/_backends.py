"""The classes that LightX2V's configuration chooses among."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from spanattn import attention, masks
from spanattn._runtime.options import Precision
from spanattn.compat._masks import NO_WINDOW, both, flash_band
from spanattn.masks import Mask, Values, _lenient

_HALF = (torch.float16, torch.bfloat16)


def attend(
    pattern: Mask | None,
    precision: Precision,
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Values | None = None,
    cu_seqlens_kv: Values | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    model_cls: str | None = None,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: Sequence[int] = NO_WINDOW,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    drop_rate: float = 0.0,
    deterministic: bool = False,
    **context: object,
) -> Tensor:
    """`[S, H, D]` or `[B, S, H, D]` to `[B * S, H * Dv]`. Callers also pass `context`, such as `block_idx`."""
    mask = pattern if attn_mask is None else both(pattern, masks.dense(attn_mask))
    if not (_covers_rows(cu_seqlens_q, q) and _covers_rows(cu_seqlens_kv, k)):
        if cu_seqlens_q is None or cu_seqlens_kv is None:
            raise ValueError("only one of cu_seqlens_q and cu_seqlens_kv is given; they must come together")
        if q.dim() == 4:
            if mask is not None and len(q) > 1:
                raise ValueError(f"cu_seqlens_q divides a batch of {len(q)}; with a mask it needs a batch of one")
            q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
        mask = both(_lenient.packed(cu_seqlens_q, cu_seqlens_kv), mask)
    mask = both(mask, flash_band(causal, window_size))
    out = attention(
        q,
        k,
        v,
        mask,
        scale=softmax_scale,
        dropout_p=dropout_p or drop_rate,
        deterministic=deterministic,
        precision=precision,
    )
    return out.flatten(-2) if out.dim() == 3 else out.flatten(-2).flatten(0, 1)


def _covers_rows(cu_seqlens: Values | None, tensor: Tensor) -> bool:
    """Whether the offsets are known to say only that each batch row is a sequence, so that no plan is needed."""
    if cu_seqlens is None:
        return True
    if not isinstance(cu_seqlens, Tensor) or not cu_seqlens.is_cpu or torch.compiler.is_compiling() or tensor.dim() < 3:
        return False
    rows, tokens = len(tensor) if tensor.dim() == 4 else 1, tensor.shape[-3]
    return cu_seqlens.tolist() == [row * tokens for row in range(rows + 1)]


class _Weightless:
    """What LightX2V asks of every module of a model. Attention has nothing to load, move or save."""

    name: str
    precision: Precision = "full"

    def __init__(self, weight_name: str | None = None) -> None:
        self.weight_name = weight_name or self.name
        self.config: Mapping[str, Any] = {}

    def set_config(self, config: Mapping[str, Any] | None = None) -> None:
        self.config = self.config if config is None else config

    def state_dict(self, destination: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        return {} if destination is None else destination

    def load_state_dict(self, *_args: object, **_kwargs: object) -> dict[str, Tensor]:
        return {}

    def _do_nothing(self, *_args: object, **_kwargs: object) -> None:
        pass

    load = load_state_dict_from_disk = to_cpu = to_cuda = _do_nothing


class DenseAttnWeight(_Weightless):
    name = "spanattn"

    def apply(self, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """`[B * S, H * Dv]`. It takes `cu_seqlens_q`, `cu_seqlens_kv`, `causal`, `softmax_scale` and the like."""
        return attend(None, self.precision, q, k, v, *args, **kwargs)

    def apply_with_lse(
        self, q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """`out [B * S, H * Dv]` and `lse [B * S, H]`."""
        out, lse = attention(q, k, v, scale=softmax_scale, return_lse=True, precision=self.precision)
        return out.flatten(-2).flatten(0, -2), lse.flatten(0, -2)


class SparseOperator:
    """An operator for `general_sparse_attn`. Its settings are `q_block_size` and `k_block_size`."""

    name = "spanattn_operator"
    precision: Precision = "full"

    def __init__(self, operator_setting: Mapping[str, Any] | None = None) -> None:
        setting = dict(operator_setting or {})
        self.q_block_size: int = setting.pop("q_block_size", 128)
        self.k_block_size: int = setting.pop("k_block_size", 128)
        if setting:
            raise ValueError(f"operator_setting holds {sorted(setting)}; it takes q_block_size and k_block_size")

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """As `DenseAttnWeight.apply`, over the nonzero blocks of `mask`, `[(B), (H), query blocks, key blocks]`."""
        keep = mask != 0 if mask.is_floating_point() else mask
        return attend(
            masks.blocks(keep, (self.q_block_size, self.k_block_size)), self.precision, q, k, v, *args, **kwargs
        )


class PaddedAttnWeight(_Weightless):
    """The DCU wrapper's interface, on any device."""

    name = "spanattn_padded"

    def apply(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_lens: Values | None = None,
        k_lens: Values | None = None,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = NO_WINDOW,
        deterministic: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        """`[B, Sq, H, Dv]` in q's dtype, with padded rows zero. It computes in q's 16-bit dtype, or else in bfloat16.

        Called as the other back ends are, with three axes or with `cu_seqlens_q`, it returns `[B * S, H * Dv]`.
        """
        dtype = q.dtype
        if not (dtype in _HALF and k.dtype == v.dtype == dtype):
            q, k, v = (tensor.to(dtype if dtype in _HALF else torch.bfloat16) for tensor in (q, k, v))
        padding = None if q_lens is None and k_lens is None else _lenient.padded(q_lens, k_lens)
        kwargs.update(dropout_p=dropout_p, softmax_scale=softmax_scale, deterministic=deterministic)
        out = attend(padding, self.precision, q, k, v, causal=causal, window_size=window_size, **kwargs).to(dtype)
        return out if q.dim() == 3 or "cu_seqlens_q" in kwargs else out.view(*q.shape[:-1], v.shape[-1])
