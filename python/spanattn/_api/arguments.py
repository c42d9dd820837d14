"""What Python must settle before the library sees a call: types, autocast, and lists in place of tensors."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from spanattn._runtime.options import DEFAULT_OPTIONS, Options, lse_dtype
from spanattn._runtime.streams import to_device
from spanattn._runtime.views import need_memory
from spanattn.masks import Mask, Values, _integers
from spanattn.masks._placement import as_index

PerHead = Tensor | Sequence[Any]

_NUMBERS = (float, int)
_EXPLAINS_GRAPH_BREAKS = torch.__version__ >= "2.9"


def read_inputs(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None) -> tuple[Tensor, Tensor, Tensor]:
    _check_input("q", q)
    _check_input("k", k)
    _check_input("v", v)
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}; it must be one of spanattn.masks, such as masks.dense(tensor)"
        )
    if torch.autograd.forward_ad._current_level >= 0:
        raise RuntimeError("spanattn.attention has no forward-mode derivative; call it outside jvp and dual_level")
    if torch._C._is_any_autocast_enabled() and not q.is_meta and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = _autocast("q", q, dtype), _autocast("k", k, dtype), _autocast("v", v, dtype)
    return q, k, v


def _autocast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    need_memory(name, tensor)
    return tensor.to(dtype)


def read_options(
    q: Tensor,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Options:
    """All but the dropout seed."""
    has_tensors = bias is not None or alibi_slopes is not None or sinks is not None
    has_choices = scale is not None or out_dtype is not None or backend is not None
    are_numbers = isinstance(softcap, _NUMBERS) and isinstance(dropout_p, _NUMBERS)  # a compiler can compare these
    if not (has_tensors or has_choices or deterministic) and are_numbers and softcap == 0 and dropout_p == 0:
        return DEFAULT_OPTIONS
    for name, value, kind in (("bias", bias, Tensor), ("out_dtype", out_dtype, torch.dtype), ("backend", backend, str)):
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a {kind.__name__} or None")
    scale_tensor = _scale_tensor(scale)
    return Options(
        bias=bias,
        alibi_slopes=_constant("alibi_slopes", read_per_head("alibi_slopes", alibi_slopes, q)),
        sinks=read_per_head("sinks", sinks, q),
        scale=None if scale is None or scale_tensor is not None else _number("scale", scale),
        softcap=_number("softcap", softcap),
        dropout_p=_number("dropout_p", dropout_p),
        deterministic=bool(deterministic),
        out_dtype=out_dtype,
        backend=backend,
        scale_tensor=_constant("scale", scale_tensor),
    )


def seeded(options: Options, q: Tensor) -> Options:
    """Draws dropout's seed outside the operator, which so stays a function that checkpointing and graphs can replay."""
    if not options.dropout_p > 0 or options.dropout_seed is not None:
        return options
    seed = torch.randint(-(1 << 63), (1 << 63) - 1, (1,), dtype=torch.int64, device=q.device)
    return options._replace(dropout_seed=seed)


def need_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")


def need_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        need_tensor(name, value)


def read_integers(name: str, values: Values, rank: int, layout: str) -> Tensor:
    """As int32 or int64, wherever they lie."""
    tensor = _integers(name, values)
    if tensor.dim() != rank:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {layout}")
    return as_index(tensor)


def read_offsets(name: str, values: Values | None) -> Tensor | None:
    return None if values is None else read_integers(name, values, 1, "[sequences + 1]")


@overload
def read_table(name: str, values: Values) -> Tensor: ...
@overload
def read_table(name: str, values: None) -> None: ...
def read_table(name: str, values: Values | None) -> Tensor | None:
    return None if values is None else read_integers(name, values, 2, "[sequences, columns]")


def read_each(name: str, values: Values | int, tokens: Tensor, offsets: Tensor | None) -> Tensor:
    """An integer for each sequence of `tokens`."""
    if not isinstance(values, (int, torch.SymInt)):
        return read_integers(name, values, 1, "[sequences]")
    sequences = max(offsets.shape[0] - 1, 0) if offsets is not None else tokens.shape[0] if tokens.dim() == 4 else 1
    return torch.full((sequences,), values, dtype=torch.int64, device="cpu")


def read_per_head(name: str, values: PerHead | None, q: Tensor) -> Tensor | None:
    if values is None:
        return None
    if isinstance(values, Tensor):
        return on_device_of(q, values) if values.is_cpu else values
    try:
        tensor = torch.tensor(values, dtype=lse_dtype(q.dtype), device="cpu")
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {values!r}; it must be a tensor or a list of numbers") from None
    return on_device_of(q, tensor)


def on_device_of(q: Tensor, tensor: Tensor) -> Tensor:
    return to_device(tensor, q.device)


def _check_input(name: str, tensor: Tensor) -> None:
    need_tensor(name, tensor)
    # Here and not only in the library, because a mask is placed before the library sees the tensors.
    if tensor.ndim not in (3, 4):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; "
            "it must be [batch, tokens, heads, head size] or [tokens, heads, head size]"
        )


def _constant(name: str, tensor: Tensor | None) -> Tensor | None:
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but attention gives it none; detach it")
    return tensor


def _number(name: str, value: float | Tensor) -> float:
    if isinstance(value, Tensor):
        _constant(name, value)
        need_memory(name, value)
    tensor = _traced_tensor(value)
    if tensor is not None and not _is_compiler_constant(tensor) and _EXPLAINS_GRAPH_BREAKS:
        torch._dynamo.graph_break(
            msg=f"{name} is {tensor.dtype} on {tensor.device.type}, which can be read only between graphs; "
            f"pass a Python number{', or one element on the host' if name == 'scale' else ''}"
        )
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {value!r}; it must be a number") from None


def _traced_tensor(value: object) -> Tensor | None:
    """A tensor or a NumPy number, as the compiler sees it."""
    if isinstance(value, _NUMBERS) or not (torch.compiler.is_compiling() and hasattr(value, "item")):
        return None
    return value if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")


def _is_compiler_constant(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float64, torch.int64)


def _scale_tensor(scale: object) -> Tensor | None:
    """What compiled code leaves to the operator to read. Reading it on a GPU would wait."""
    tensor = _traced_tensor(scale)
    if tensor is None or not tensor.is_cpu or tensor.numel() != 1:
        return None
    return tensor if isinstance(scale, Tensor) or not _is_compiler_constant(tensor) else None
