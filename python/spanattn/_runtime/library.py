"""Loads the library, and turns its statuses into exceptions."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from importlib.resources import files

from spanattn._runtime import abi

library = ctypes.CDLL(str(files("spanattn") / "libspanattn.so"))

library.spanattn_version.restype = c_char_p
library.spanattn_last_error.restype = c_char_p
library.spanattn_check_backend.argtypes = (c_int32, abi.Device)
library.spanattn_cpu_level.argtypes = (POINTER(c_char_p),)
library.spanattn_prepare.argtypes = (POINTER(abi.Call), POINTER(abi.Dispatch))
library.spanattn_plan.argtypes = (POINTER(abi.Call),)
library.spanattn_quantise.argtypes = (POINTER(abi.Call),)
library.spanattn_forward.argtypes = (POINTER(abi.Call),)
library.spanattn_backward.argtypes = (POINTER(abi.Call),)
library.spanattn_merge.argtypes = (POINTER(abi.Merging),)
library.spanattn_append.argtypes = (POINTER(abi.Appending),)
library.spanattn_prepare_top_blocks.argtypes = (POINTER(abi.BlockChoice), POINTER(c_size_t))
library.spanattn_top_blocks.argtypes = (POINTER(abi.BlockChoice),)
library.spanattn_check_append.argtypes = (POINTER(abi.Appending),)
library.spanattn_check_device.argtypes = (abi.Device,)
library.spanattn_check_pages.argtypes = (POINTER(abi.Call),)
library.spanattn_check_mask.argtypes = (POINTER(abi.Mask), abi.Extent)
library.spanattn_count_tiles.argtypes = (POINTER(abi.Mask), abi.Extent, c_int32, c_int32, POINTER(abi.TileCounts))
library.spanattn_count_cells.argtypes = (POINTER(abi.Mask), abi.Extent, POINTER(abi.Part), c_int32, c_void_p, c_void_p)
library.spanattn_fit_bits.argtypes = (POINTER(abi.Term), abi.Extent, POINTER(abi.Fit))
library.spanattn_deal.argtypes = (POINTER(c_double), c_int32, c_int32, POINTER(c_int32))
library.spanattn_neighborhood.argtypes = (c_int64, c_int64, POINTER(c_double), c_int64, c_double, c_void_p)
library.spanattn_neighborhood_spans.argtypes = library.spanattn_neighborhood.argtypes
library.spanattn_radial.argtypes = (c_int64, c_int64, c_void_p)

_EXCEPTIONS = {1: ValueError, 2: TypeError, 3: ValueError, 4: RuntimeError, 5: ValueError}


def last_error() -> str:
    message: bytes = library.spanattn_last_error()
    return message.decode()


def check(status: int) -> None:
    if status:
        raise _EXCEPTIONS[status](last_error())


def cpu_level() -> str:
    name = c_char_p()
    check(library.spanattn_cpu_level(name))
    return (name.value or b"").decode()
