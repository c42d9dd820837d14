"""Tensors as the library's flat views."""

from ctypes import Structure
from functools import cache
from struct import Struct

import torch
from torch import Tensor

from spanattn._native import abi

_DTYPES = {
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float32: 3,
    torch.float64: 4,
    torch.int32: 5,
    torch.int64: 6,
    torch.bool: 7,
}
_MAX_RANK = 4
# One packing call a tensor: setting ctypes fields one by one would be most of a small call's time.
_PACKERS = [Struct("P4i" + f"{rank}q{8 * (_MAX_RANK - rank)}x" * 2).pack_into for rank in range(_MAX_RANK + 1)]


def dtype_code(name: str, dtype: torch.dtype) -> int:
    if dtype not in _DTYPES:
        raise TypeError(f"{name} is {dtype}; attention computes in bfloat16, float16, float32 or float64")
    return _DTYPES[dtype]


@cache
def device_code(device: torch.device) -> tuple[int, int]:
    if device.type == "cpu":
        return abi.HOST, 0
    # ROCm's and DCU's builds of torch also call their devices "cuda".
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return abi.CUDA if is_nvidia else abi.OTHER_DEVICE, device.index or 0


def set_view(struct: Structure, field: str, tensor: Tensor) -> None:
    """The caller keeps `tensor` alive. Of a tensor with too many dimensions the library needs only their number."""
    shape, strides = tensor.shape, tensor.stride()
    rank = len(strides)
    packed_rank = rank if rank <= _MAX_RANK else 0
    _PACKERS[packed_rank](
        struct,
        getattr(type(struct), field).offset,
        tensor.data_ptr(),
        dtype_code(field, tensor.dtype),
        rank,
        *device_code(tensor.device),
        *(shape if packed_rank else ()),
        *strides[:packed_rank],
    )
