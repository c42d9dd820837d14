"""Tensors as the library's flat views."""

from ctypes import Structure, sizeof
from functools import lru_cache
from struct import Struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanattn._runtime import abi

_DTYPES = {
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float32: 3,
    torch.float64: 4,
    torch.int32: 5,
    torch.int64: 6,
    torch.bool: 7,
    torch.int8: 8,
    torch.float8_e4m3fn: 9,
}
_MOST_DIMENSIONS = 4
# Setting ctypes fields one by one would be most of a small call's time, so a view is written as bytes.
_VIEW_FORMAT = f"P{sizeof(abi.View) - abi.View.dtype.offset}s"
_pack_view = Struct(_VIEW_FORMAT).pack_into
# A call begins with its size, its back end and the views of q, k and v.
_pack_call = Struct("Ii" + 3 * _VIEW_FORMAT).pack_into
# A freed storage's address is 0, so a view of it has only its offset for an address. No offset is this large.
SURELY_MEMORY = 1 << 40
# The caller's own tensors that the library writes to.
_WRITTEN = ("dq", "dk", "dv", "k_cache", "v_cache")
_CALL_SIZE = sizeof(abi.Call)
_OFFSETS: dict[type[Structure], dict[str, int]] = {
    struct: {name: getattr(struct, name).offset for name, kind, *_ in struct._fields_ if kind is abi.View}
    for struct in (abi.Appending, abi.BlockChoice, abi.Call, abi.Gradients, abi.Mask, abi.Term)
}
_CALL_OFFSETS = _OFFSETS[abi.Call]


class ResultShapes(NamedTuple):
    """Shared by the calls whose q, k and v have the same layouts. Asking a tensor again would take longer."""

    rows: tuple[int, ...]  # the shape of `lse`
    out: tuple[int, ...] | None  # None if it is q's
    tails: dict[tuple[str, torch.dtype], bytes]  # by field and dtype


def dtype_code(name: str, dtype: torch.dtype) -> int:
    if dtype not in _DTYPES:
        raise TypeError(f"{name} is {dtype}; attention computes in bfloat16, float16, float32 or float64")
    return _DTYPES[dtype]


def device_code(device: torch.device) -> tuple[int, int]:
    if device.type == "cpu":
        return abi.HOST, 0
    # ROCm's and DCU's builds of torch also call their devices "cuda".
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return abi.CUDA if is_nvidia else abi.OTHER_DEVICE, device.index or 0


def has_memory(tensor: Tensor) -> bool:
    """False once its storage has been resized to 0, as FSDP leaves that of a parameter."""
    if torch.compiler.is_compiling() or _is_wrapper(tensor):  # it stands for a tensor that is seen later
        return True
    return tensor.data_ptr() >= SURELY_MEMORY or tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not torch._C._has_storage(tensor)


def need_memory(name: str, tensor: Tensor) -> None:
    if not has_memory(tensor):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} but no memory: its storage was resized to 0, "
            "as FSDP does to a parameter that is not gathered"
        )


def new_call(q: Tensor, k: Tensor, v: Tensor) -> abi.Call:
    """One look-up and one write serve all three views. The caller keeps the tensors alive.

    The struct also gets the attribute `result_shapes`.
    """
    q_tail, k_tail, v_tail, shapes = _input_tails(
        q.dtype, q.device, q.shape, q.stride(),
        k.dtype, k.device, k.shape, k.stride(),
        v.dtype, v.device, v.shape, v.stride(),
    )  # fmt: skip
    call, q_at, k_at, v_at = abi.Call(), q.data_ptr(), k.data_ptr(), v.data_ptr()
    _pack_call(call, 0, _CALL_SIZE, 0, q_at, q_tail, k_at, k_tail, v_at, v_tail)
    call.result_shapes = shapes
    if q_at < SURELY_MEMORY or k_at < SURELY_MEMORY or v_at < SURELY_MEMORY:
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            need_memory(name, tensor)
    if q.is_neg() or k.is_neg() or v.is_neg():
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            set_view(call, name, tensor)
    return call


def set_view(struct: Structure, field: str, tensor: Tensor) -> None:
    """The caller keeps `tensor` alive."""
    dtype, address = _DTYPES.get(tensor.dtype) or dtype_code(field, tensor.dtype), tensor.data_ptr()
    if address < SURELY_MEMORY:
        need_memory(field, tensor)
    if tensor.is_neg():  # its memory holds the opposite of its values
        if field in _WRITTEN:
            raise ValueError(f"{field} is a negated view, which cannot be written to; pass a tensor of its own")
        tensor = vars(struct)[f"resolved_{field}"] = tensor.resolve_neg()
        address = tensor.data_ptr()
    tail = _view_tail(dtype, tensor.device, tensor.shape, tensor.stride())
    _pack_view(struct, _OFFSETS[type(struct)][field], address, tail)


def set_result_view(call: abi.Call, field: str, tensor: Tensor) -> None:
    """`set_view` for a new contiguous tensor, whose shape and device follow from those of the call's q, k and v."""
    tails, key = call.result_shapes.tails, (field, tensor.dtype)
    if (tail := tails.get(key)) is None:
        tail = tails[key] = _view_tail(dtype_code(field, tensor.dtype), tensor.device, tensor.shape, tensor.stride())
    _pack_view(call, _CALL_OFFSETS[field], tensor.data_ptr(), tail)


def view_of(name: str, tensor: Tensor) -> abi.View:
    """For a view that is no struct's field. The caller keeps `tensor` alive, and has resolved its negative bit."""
    dtype, view = dtype_code(name, tensor.dtype), abi.View()
    need_memory(name, tensor)
    _pack_view(view, 0, tensor.data_ptr(), _view_tail(dtype, tensor.device, tensor.shape, tensor.stride()))
    return view


@lru_cache(maxsize=1024)
def _input_tails(*layouts: Any) -> tuple[bytes, bytes, bytes, ResultShapes]:
    """From the dtype, device, shape and strides of q, k and v. One flat key is the quickest to look up."""
    q, k, v = layouts[:4], layouts[4:8], layouts[8:]
    q_tail, k_tail, v_tail = (
        _view_tail(dtype_code(name, dtype), device, shape, strides)
        for name, (dtype, device, shape, strides) in zip("qkv", (q, k, v), strict=True)
    )
    q_shape, v_shape = tuple(q[2]), tuple(v[2])
    out = q_shape[:-1] + v_shape[-1:]
    return q_tail, k_tail, v_tail, ResultShapes(q_shape[:-1], None if out == q_shape else out, {})


@lru_cache(maxsize=1024)
def _view_tail(dtype: int, device: torch.device, shape: torch.Size, strides: tuple[int, ...]) -> bytes:
    """All of a view but its pointer. Of a tensor with too many dimensions the library needs only their number."""
    view = abi.View(
        None, dtype, len(shape), device_code(device), tuple(shape[:_MOST_DIMENSIONS]), strides[:_MOST_DIMENSIONS]
    )
    return bytes(view)[abi.View.dtype.offset :]
