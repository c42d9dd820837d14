"""Makes Triton's interpreter compute as a GPU does. It holds bfloat16 as integers, and truncates to it."""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def dot(self, a, b, sums, *precision):
    """The bits of NumPy's float32 sums depend on which operand is the left, and a GPU's do not."""
    a, b = (widened(operand).data.astype(np.float64) for operand in (a, b))
    return TensorHandle((a @ b + sums.data).astype(sums.data.dtype), sums.dtype.scalar)


def install():
    cast, patch_language = InterpreterBuilder.cast_impl, interpreter._patch_lang
    patched = set()

    def cast_with_rounding(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        rounded = torch.from_numpy(np.array(source.data, dtype=np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def patch_language_once(function):
        """It patches again at each call of a device function, which takes most of its time."""
        if tl.load.__module__ != interpreter.__name__:  # a new launch
            patched.clear()
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def giving_booleans(compare):
        """Triton 3.9 gives a comparison its operands' type, which its loads then refuse as a mask."""
        return lambda self, a, b: TensorHandle(compare(self, a, b).data.astype(bool), tl.int1)

    for name, compare in list(vars(InterpreterBuilder).items()):
        if name.startswith(("create_icmp", "create_fcmp")):
            setattr(InterpreterBuilder, name, giving_booleans(compare))
    InterpreterBuilder.cast_impl = cast_with_rounding
    InterpreterBuilder.create_dot = dot
    interpreter._patch_lang = patch_language_once
    # Its search for overflow takes several operations for each one, and then reports nothing.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(
        builder.options, sanitize_overflow=False, allowed_dot_input_precisions=("tf32", "bf16x6", "ieee")
    )
    np.seterr(all="ignore")
