"""What Python must settle before the library sees a call: types, autocast, and lists in place of tensors."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from spanattn._runtime.calls import Call
from spanattn._runtime.integers import read_integers
from spanattn._runtime.key_sources import CONTIGUOUS, read_pages
from spanattn._runtime.modes import requires_gradient
from spanattn._runtime.options import DEFAULT_OPTIONS, FIELDS, LEARNABLE, Axes, Options, lse_dtype
from spanattn._runtime.streams import to_device
from spanattn._runtime.views import need_memory
from spanattn.masks import Mask, Values

PerHead = Tensor | Sequence[Any]
CacheScale = Tensor | Sequence[Any] | float

_NUMBERS = (float, int)
_PLAIN = (float, int, str)  # a compiler can compare these
_DEFAULTS = {field.name: field.default for field in FIELDS}
_PER_HEAD = tuple(field.name for field in FIELDS if field.axes in (Axes.HEADS, Axes.KEY_HEADS))
_EXPLAINS_GRAPH_BREAKS = torch.__version__ >= "2.9"


def read_inputs(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None) -> tuple[Tensor, Tensor, Tensor]:
    are_tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    if not (are_tensors and 3 <= q.ndim <= 4 and 3 <= k.ndim <= 4 and 3 <= v.ndim <= 4):
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            _check_input(name, tensor)
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}; it must be one of spanattn.masks, such as masks.dense(tensor)"
        )
    if forward_ad._current_level >= 0:
        raise RuntimeError("spanattn.attention has no forward-mode derivative; call it outside jvp and dual_level")
    if torch._C._is_any_autocast_enabled() and not q.is_meta and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q = _autocast("q", q, dtype)
        if k.dtype != torch.float8_e4m3fn:
            k, v = _autocast("k", k, dtype), _autocast("v", v, dtype)
    return q, k, v


def _autocast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    need_memory(name, tensor)
    return tensor.to(dtype)


def read_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    page_table: Values | None,
    first_slots: Values | None,
    keywords: dict[str, object],
) -> Call:
    q, k, v = read_inputs(q, k, v, mask)
    options = read_options(q, keywords) if keywords else DEFAULT_OPTIONS
    if page_table is None and first_slots is None:
        return Call(q, k, v, mask, options, CONTIGUOUS)
    return Call(q, k, v, mask, options, read_pages(k, page_table, first_slots))


def read_options(q: Tensor, keywords: dict[str, object]) -> Options:
    """From the caller's values, under the names of the record's fields."""
    read: dict[str, Any] = {}
    for name, value in keywords.items():
        if value is _DEFAULTS[name] or (isinstance(value, _PLAIN) and value == _DEFAULTS[name]):
            continue
        if name == "scale" and (tensor := _scale_tensor(value)) is not None:
            read["scale_tensor"] = _constant(name, tensor)
        else:
            read[name] = _READERS[name](name, value, q)
    return Options(**read) if read else DEFAULT_OPTIONS


def need_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")


def need_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        need_tensor(name, value)


def tensors_of(name: str, values: Sequence[Tensor] | Tensor) -> list[Tensor]:
    try:
        tensors = list(values)
    except TypeError:
        raise TypeError(f"{name} is a {type(values).__name__}; it must be a sequence of tensors") from None
    if not tensors:
        raise ValueError(f"{name} is empty; it needs at least one tensor")
    for n, tensor in enumerate(tensors):
        need_tensor(f"{name}[{n}]", tensor)
    return tensors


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


def read_per_head(name: str, values: CacheScale | None, q: Tensor) -> Tensor | None:
    if values is None:
        return None
    if isinstance(values, _NUMBERS):
        return q.new_full((), values, dtype=lse_dtype(q.dtype))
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
    if tensor is not None and torch.is_grad_enabled() and requires_gradient(tensor):
        raise ValueError(f"{name} requires a gradient, but attention gives it none; detach it")
    return tensor


def _need_type(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        allowed = kind.__name__ + (" or None" if _DEFAULTS[name] is None else "")
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a {allowed}")
    return value


def _read_tensor(name: str, value: Any, q: Tensor) -> Tensor | None:
    tensor = read_per_head(name, value, q) if name in _PER_HEAD else _need_type(name, value, Tensor)
    return tensor if name in LEARNABLE else _constant(name, tensor)


def _read_number(name: str, value: float | Tensor, _q: Tensor) -> float:
    if isinstance(value, _NUMBERS):
        return float(value)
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
    if isinstance(value, _NUMBERS) or not torch.compiler.is_compiling():
        return None
    if isinstance(value, Tensor):
        return value
    return torch.as_tensor(value, device="cpu") if hasattr(value, "item") else None


def _is_compiler_constant(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float64, torch.int64)


def _scale_tensor(scale: object) -> Tensor | None:
    """What compiled code leaves to the operator to read. Reading it on a GPU would wait."""
    tensor = _traced_tensor(scale)
    if tensor is None or not tensor.is_cpu or tensor.numel() != 1:
        return None
    return tensor if isinstance(scale, Tensor) or not _is_compiler_constant(tensor) else None


_READERS_BY_KIND: dict[type, Callable[[str, Any, Tensor], Any]] = {
    Tensor: _read_tensor,
    float: _read_number,
    bool: lambda _name, value, _q: bool(value),
    str: lambda name, value, _q: _need_type(name, value, str),
    torch.dtype: lambda name, value, _q: _need_type(name, value, torch.dtype),
}
_READERS = {field.name: _READERS_BY_KIND[field.kind] for field in FIELDS}
