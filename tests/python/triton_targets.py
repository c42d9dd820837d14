"""Compiles the Triton kernels of a call for a GPU that the machine need not have."""

import contextlib
import io
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import spanattn
from spanattn._runtime import choice, triton_calls
from spanattn.triton import _launch


class Gpu(NamedTuple):
    target: GPUTarget
    shared_kib: int
    instruction: str  # how its matrix instructions begin


GPUS = {
    "gfx90a": Gpu(GPUTarget("hip", "gfx90a", 64), 64, "v_mfma"),
    "gfx942": Gpu(GPUTarget("hip", "gfx942", 64), 64, "v_mfma"),
    "gfx950": Gpu(GPUTarget("hip", "gfx950", 64), 160, "v_mfma"),
    "gfx1100": Gpu(GPUTarget("hip", "gfx1100", 32), 64, "v_wmma"),
    "sm_80": Gpu(GPUTarget("cuda", 80, 32), 99, "mma.sync"),  # as little as 8.6 and 8.9 have
    "sm_90": Gpu(GPUTarget("cuda", 90, 32), 227, "wgmma.mma_async"),
    "sm_100": Gpu(GPUTarget("cuda", 100, 32), 227, "tcgen05.mma"),
    "sm_120": Gpu(GPUTarget("cuda", 120, 32), 99, "mma.sync"),
}
TENSOR_MEMORY_COLUMNS = 512


class Compiled(NamedTuple):
    shared_bytes: int
    tensor_columns: int
    spilled_bytes: int
    assembly: str
    log: str  # of ptxas
    cubin: bytes

    def sass(self):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name], text=True)


def loops_with_products(sass):
    """The text from a label to a branch back to it."""
    labels = {label[1]: label.start() for label in re.finditer(r"^(\.L_x_\d+):", sass, re.MULTILINE)}
    loops = [sass[labels[branch[1]] : branch.end()] for branch in re.finditer(r"BRA .*\((\.L_x_\d+)\)", sass)]
    return [loop for loop in loops if "HGMMA" in loop]


def unwritten_uniform_registers(sass):
    """Those that a sum reads before any instruction has named them, as ptxas 12.8 can do for wgmma's descriptors."""
    named, unwritten = set(), set()
    for operation, operands in re.findall(r"\*/ +(?:@!?U?P\d )?([A-Z][\w.]*) ([^;]*);", sass):
        numbers = [int(number) for number in re.findall(r"\bUR(\d+)", operands)]
        if operation.startswith(("UIADD3", "ULOP3")) and operands.startswith("UR"):
            unwritten |= set(numbers[1:]) - named
        if operands.startswith("UR"):
            named |= set(range(numbers[0], numbers[0] + (2 if re.search(r"\.(64|WIDE)", operation) else 1)))
        elif operation == "R2UR":
            named.update(numbers)
    return unwritten


def launches_of(architecture, q, k, v, mask=None, gradients=True, **options):
    """What a call on host tensors would launch there. Nothing runs."""
    launches = []
    with (
        mock.patch.object(_launch, "run", lambda launch, _: launches.append(launch)),
        mock.patch.object(triton_calls, "architecture_of", return_value=architecture),
        mock.patch.object(choice, "_objection", return_value=""),
    ):
        q = q.detach().requires_grad_(gradients)
        out = spanattn.attention(q, k, v, mask, backend="triton", **options)
        if gradients:
            out.backward(torch.empty_like(out))
    return launches


def compile_for(architecture, launch):
    target, log = GPUS[architecture].target, io.StringIO()
    with triton.knobs.nvidia.scope(), triton.knobs.compilation.scope(), contextlib.redirect_stdout(log):
        triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
        kernel = _launch.compile_for(launch, target)
    if target.backend == "hip":
        assembly = kernel.asm["amdgcn"]
        spilled = int(re.search(r"\.vgpr_spill_count: +(\d+)", assembly)[1]) * 4
    else:
        assembly, spilled = kernel.asm["ptx"], int(re.search(r"(\d+) bytes spill stores", log.getvalue())[1])
    columns = getattr(kernel.metadata, "tmem_size", None) or 0
    return Compiled(kernel.metadata.shared, columns, spilled, assembly, log.getvalue(), kernel.asm.get("cubin", b""))
