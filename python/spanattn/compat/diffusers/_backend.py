"""An attention back end for diffusers' dispatcher."""

from functools import partial
from typing import Any

from torch import Tensor

from spanattn import attention
from spanattn._runtime.options import Precision
from spanattn.compat._video import check_precision
from spanattn.compat.diffusers import _stand_ins
from spanattn.compat.diffusers._parallel import attend_shards
from spanattn.compat.sdpa import refuse_shards, sdpa_mask


def register(backend: str = "native", *, precision: Precision = "full") -> None:
    """Takes the place of one of diffusers' back ends, whose list of names is closed.

    Models use `"native"` unless told otherwise, and with it we also take the models that call PyTorch themselves.
    Name another to choose by `model.set_attention_backend(backend)`.
    """
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    check_precision(precision)
    name = AttentionBackendName(backend)
    _AttentionBackendRegistry.register(name)(partial(attention_backend, precision=precision))
    if hasattr(_AttentionBackendRegistry, "_supports_context_parallel"):
        _AttentionBackendRegistry._supports_context_parallel.add(name.value)
    if name == AttentionBackendName.NATIVE:
        _stand_ins.install()
        _stand_ins.registered.precision = precision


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
    _parallel_config: Any = None,
    precision: Precision = "full",
) -> Tensor | tuple[Tensor, Tensor]:
    """Tensors are `[B, S, H, D]` and `lse` is `[B, S, H]`. A mask means what it does to PyTorch, or is `[B, Sk]`."""
    refuse_shards(query, key, value)
    if not enable_gqa and key.shape[-2] not in (1, query.shape[-2]):
        raise ValueError(f"query has {query.shape[-2]} heads and key has {key.shape[-2]}; that needs enable_gqa=True")
    if _stand_ins.skips_scores() and query.shape[1] == key.shape[1]:
        return value
    call = _stand_ins.Call(query, key, value, attn_mask, dropout_p, is_causal, scale, _parallel_config)
    if _parallel_config is not None:
        results = attend_shards(call, precision)
        return results if return_lse else results[0]
    mask = sdpa_mask(call.cells(), is_causal)
    if return_lse:
        return attention(
            query, key, value, mask, scale=scale, dropout_p=dropout_p, precision=precision, return_lse=True
        )
    return attention(query, key, value, mask, scale=scale, dropout_p=dropout_p, precision=precision)
