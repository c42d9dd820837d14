"""A GPU that no native back end can use, and a compiler that makes slow kernels, are named with their cures."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import reference
import spanattn
from spanattn._runtime import abi, passes, views
from spanattn._runtime.library import library

NOT_BUILT = "built without CUDA; put nvcc 12.4 or later on PATH"


@pytest.fixture
def absent_gpu(monkeypatch):
    """The library is told that the host's tensors lie on a GPU that no machine has."""

    def forget_devices():
        views._input_tails.cache_clear()
        views._view_tail.cache_clear()

    monkeypatch.setattr(views, "device_code", lambda _: (abi.CUDA, 99))
    monkeypatch.setattr(passes, "_warned", set())
    forget_devices()
    yield
    forget_devices()


def warnings_of_training(**options):
    q, k, v = torch.randn(3, 1, 9, 2, 8, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            out = spanattn.attention(q, k, v, **options)
            out.sum().backward()
    torch.testing.assert_close(out, reference.attention(q.double(), k.double(), v.double())[0].float())
    return [str(warning.message) for warning in caught]


@pytest.mark.usefixtures("absent_gpu")
def test_it_warns_once_with_the_cause_and_the_cure():
    assert warnings_of_training(backend="portable") == []
    (message,) = warnings_of_training()
    assert "slow portable back end: sm80 cannot run on" in message
    assert any(cure in message for cure in (NOT_BUILT, "driver was found; install one", "check that nvidia-smi works"))


def test_an_old_driver_is_named(tmp_path):
    """In a process without torch, which would load the real driver."""
    driver = "int cuDriverGetVersion(int* version) { *version = 11080; return 0; }"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=driver, text=True, check=True)
    program = f"""
from ctypes import *
class Device(Structure): _fields_ = [("type", c_int32), ("index", c_int32)]
library = CDLL({library._name!r})
library.spanattn_last_error.restype = c_char_p
assert library.spanattn_check_backend({abi.BACKEND_IDS["sm80"]}, Device({abi.CUDA}, 0))
print(library.spanattn_last_error().decode())
"""
    environment = os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', tmp_path)}"}
    message = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert NOT_BUILT in message or all(text in message for text in ("supports CUDA 11.8", "; update the driver"))


CLEAN = "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"


@pytest.mark.parametrize("tests", ["ON", "OFF"])
@pytest.mark.parametrize(
    "report",
    [
        "    8 bytes stack frame, 20 bytes spill stores, 20 bytes spill loads",
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized",
    ],
    ids=["spill", "serialised"],
)
def test_a_slow_kernel_is_fatal_only_in_a_build_with_tests(tmp_path, tests, report):
    def build(report, status=0):
        script = Path(__file__).parents[2] / "cmake" / "check-ptxas.sh"
        compiler = ["sh", "-c", f'touch kernel.o; echo "{report}"; exit {status}', "nvcc", "-o", "kernel.o"]
        done = subprocess.run([script, *compiler], cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, sorted(path.name for path in tmp_path.glob("kernel*")), done.stderr

    (tmp_path / "CMakeCache.txt").write_text(f"SPANATTN_CUDA:BOOL=ON\nSPANATTN_TESTS:BOOL={tests}\n")
    status, files, said = build(report)
    assert (status, files) == ((1, []) if tests == "ON" else (0, ["kernel.o", "kernel.o.slow"]))
    assert ("error: " if tests == "ON" else "warning: ") in said
    assert build(CLEAN) == (0, ["kernel.o"], "")
    assert build("kernel.cu(1): error: no", status=2)[::2] == (2, "kernel.cu(1): error: no\n")
