"""Tensors as the library's flat views."""

from ctypes import Structure, sizeof
from functools import lru_cache
from struct import Struct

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
}
_MAX_RANK = 4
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
    for struct in (abi.Appending, abi.Call, abi.Gradients, abi.Mask, abi.Term)
}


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
    """One look-up and one write serve all three views. The caller keeps the tensors alive."""
    q_tail, k_tail, v_tail = _input_tails(
        (q.dtype, q.device, q.shape, q.stride()),
        (k.dtype, k.device, k.shape, k.stride()),
        (v.dtype, v.device, v.shape, v.stride()),
    )
    call, q_at, k_at, v_at = abi.Call(), q.data_ptr(), k.data_ptr(), v.data_ptr()
    _pack_call(call, 0, _CALL_SIZE, 0, q_at, q_tail, k_at, k_tail, v_at, v_tail)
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


def view_of(tensor: Tensor) -> abi.View:
    """For a view that is no struct's field. The caller keeps `tensor` alive, and has resolved its negative bit."""
    need_memory("a tensor", tensor)
    view = abi.View()
    _pack_view(
        view, 0, tensor.data_ptr(), _view_tail(_DTYPES[tensor.dtype], tensor.device, tensor.shape, tensor.stride())
    )
    return view


@lru_cache(maxsize=1024)
def _input_tails(*layouts: tuple[torch.dtype, torch.device, torch.Size, tuple[int, ...]]) -> tuple[bytes, ...]:
    return tuple(
        _view_tail(dtype_code(name, dtype), device, shape, strides)
        for name, (dtype, device, shape, strides) in zip("qkv", layouts, strict=True)
    )


@lru_cache(maxsize=1024)
def _view_tail(dtype: int, device: torch.device, shape: torch.Size, strides: tuple[int, ...]) -> bytes:
    """All of a view but its pointer. Of a tensor with too many dimensions the library needs only their number."""
    view = abi.View(None, dtype, len(shape), device_code(device), tuple(shape[:_MAX_RANK]), strides[:_MAX_RANK])
    return bytes(view)[abi.View.dtype.offset :]
