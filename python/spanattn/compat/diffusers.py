"""An attention back end for diffusers' models that call `dispatch_attention_fn`, such as Wan's transformer."""

from functools import partial

from torch import Tensor

from spanattn import attention
from spanattn._runtime.abi import PRECISIONS
from spanattn._runtime.options import Precision
from spanattn.compat.sdpa import refuse_shards, sdpa_mask

__all__ = ["attention_backend", "register"]


def register(backend: str = "native", *, precision: Precision = "full") -> None:
    """Takes the place of one of diffusers' back ends, whose list of names is closed.

    Models use `"native"` unless told otherwise. Name another to choose by `model.set_attention_backend(backend)`.
    """
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; this version has {', '.join(PRECISIONS)}")
    _AttentionBackendRegistry.register(AttentionBackendName(backend))(partial(attention_backend, precision=precision))


def attention_backend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: object = None,
    precision: Precision = "full",
) -> Tensor | tuple[Tensor, Tensor]:
    """Tensors are `[B, S, H, D]` and `lse` is `[B, S, H]`. A mask means what it does to PyTorch, or is `[B, Sk]`."""
    refuse_shards(query, key, value)
    if _parallel_config is not None:
        raise NotImplementedError("_parallel_config is given, but this back end has no context parallelism")
    if not enable_gqa and key.shape[-2] not in (1, query.shape[-2]):
        raise ValueError(f"query has {query.shape[-2]} heads and key has {key.shape[-2]}; that needs enable_gqa=True")
    if attn_mask is not None and attn_mask.shape == key.shape[:2]:
        attn_mask = attn_mask[:, None, None]
    mask = sdpa_mask(attn_mask, is_causal)
    if return_lse:
        return attention(
            query, key, value, mask, scale=scale, dropout_p=dropout_p, precision=precision, return_lse=True
        )
    return attention(query, key, value, mask, scale=scale, dropout_p=dropout_p, precision=precision)
