import ctypes
import gc
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("bad_values", "checks")

# `make test-emulated` tests another build of the library than the package's own.
if build := os.environ.get("SPANATTN_TEST_BUILD"):
    with mock.patch("importlib.resources.files", return_value=Path(build).resolve()):
        import spanattn

import spanattn  # noqa: E402
from checks import Target  # noqa: E402
from spanattn._runtime import abi  # noqa: E402
from spanattn._runtime.architectures import why_no_triton  # noqa: E402
from spanattn._runtime.library import cpu_level, library  # noqa: E402

HAS_GPU = torch.cuda.is_available()
CAPABILITY = torch.cuda.get_device_capability() if HAS_GPU and torch.version.hip is None else (0, 0)


def runs_here(level):
    with mock.patch.dict(os.environ, SPANATTN_CPU_LEVEL=level):
        try:
            return cpu_level() == level
        except ValueError:
            return False


CPU_LEVELS = ["baseline", *filter(runs_here, ["avx2", "avx512", "avx512_bf16", "amx"])]

TARGETS = [Target("cpu", "portable")]
if HAS_GPU:
    TARGETS.append(Target("cuda", "portable"))
if CAPABILITY == (9, 0):
    TARGETS.append(Target("cuda", "sm90"))
if CAPABILITY >= (8, 0):
    TARGETS += [Target("cuda", "sm80"), Target("cuda", "sm80", tiles="small")]
if HAS_GPU and not why_no_triton(torch.device("cuda", 0)):
    TARGETS += [Target("cuda", "triton"), Target("cuda", "triton", usual_dtype="float32")]
if not why_no_triton(torch.device("cpu")):  # TRITON_INTERPRET=1
    import interpreter

    interpreter.install()
    TARGETS += [Target("cpu", "triton"), Target("cpu", "triton", usual_dtype="float32")]
# Files and tests of what docs/backends.md says that it lacks.
LACKED_BY_TRITON = {"test_eight_bit_caches", "test_indices", "test_latent", "test_head_sizes_of_zero", "test_key_lists"}

# The fixtures that examples share hold no state.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def keep_freed_memory():
    """glibc would return each large tensor's pages, and faulting them in again takes a fifth of the tests' time."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def pytest_configure(config):
    keep_freed_memory()
    config.addinivalue_line(
        "markers", "gpu: needs a GPU of compute capability 8.0 or later, and is deselected without one"
    )
    config.addinivalue_line("markers", "hopper: needs a GPU of compute capability 9.0, and is deselected without one")
    config.addinivalue_line("markers", "fp8: needs compute capability 8.9 or later, and is deselected without it")
    config.addinivalue_line("markers", "each_cpu_level: runs `cpu` at every instruction-set level that runs here")
    config.addinivalue_line("markers", "two_gpus: needs two such GPUs, and is deselected without them")
    config.addinivalue_line("markers", "transformers_5: is left out of the run with transformers 4.57")
    config.addinivalue_line("markers", "stress: takes long or much memory, and runs only when -m asks for it")
    config.addinivalue_line("markers", "alone: a stress test that is timed or fills the memory, and so runs by itself")


def pytest_generate_tests(metafunc):
    """`target` is every device and back end here; the other fixtures are some of them."""
    levels = CPU_LEVELS if metafunc.definition.get_closest_marker("each_cpu_level") else [""]
    every = [*TARGETS, *(Target("cpu", "cpu", level) for level in levels)]
    if LACKED_BY_TRITON & {metafunc.module.__name__, metafunc.function.__name__}:
        every = [t for t in every if t.backend != "triton"]
    if metafunc.module.__name__ == "test_threads":  # Triton's interpreter has global state
        every = [t for t in every if t[:2] != ("cpu", "triton")]
    fixtures = {
        "target": every,
        "float32_target": [t for t in every if t.dtype == torch.float32],
        "portable": [t for t in every if t.backend == "portable"],
        "native": [t for t in every if t.backend != "portable" and not t.usual_dtype],
        "in_library": [t for t in every if t.backend in ("sm90", "sm80", "cpu")],
        "gpu": [t for t in every if t.backend in ("sm90", "sm80")],
        "triton": [t for t in every if t.backend == "triton"],
        "cpu": [t for t in every if t.backend == "cpu"],
    }
    for name, targets in fixtures.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, targets, ids=str)
    if "gpus_targets" in metafunc.fixturenames:
        metafunc.parametrize("gpus_targets", [fixtures["gpu"]], ids=["cuda"])
    if "targets_of_a_device" in metafunc.fixturenames:
        by_device = {t.device: [o for o in every if o.device == t.device and o.backend != "triton"] for t in every}
        # Apart, because compiling its kernels takes far longer than running all the others.
        by_device |= {str(t): [t] for t in every if t.backend == "triton" and not t.usual_dtype}
        metafunc.parametrize("targets_of_a_device", by_device.values(), ids=list(by_device))


def pytest_collection_modifyitems(config, items):
    gpus = torch.cuda.device_count() if CAPABILITY >= (8, 0) else 0
    here = {"gpu": gpus >= 1, "two_gpus": gpus >= 2, "hopper": CAPABILITY == (9, 0), "fp8": CAPABILITY >= (8, 9)}
    for marker, is_here in here.items():
        if not is_here:
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports leave millions of lasting objects, which the garbage collector would walk again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leaves_no_fault():
    """A bad value on the GPU fails the test that did not expect it, and not the next."""
    yield
    spanattn.check()


@pytest.fixture(autouse=True)
def _returns_gpu_memory():
    """Many processes share one GPU, and torch would keep each one's peak."""
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2 << 30:
        torch.cuda.empty_cache()


@pytest.fixture
def unaudited(monkeypatch):
    """Native calls take their masks for valid, so that what the kernels make of bad values is not overwritten."""
    monkeypatch.setattr(spanattn._runtime.faults, "report", lambda findings: None)  # for `to_dense`
    for name in ("spanattn_forward", "spanattn_backward"):

        def run(call, function=getattr(library, name)):  # noqa: B008
            abi.Mask.from_address(call.mask).is_validated = 1
            return function(call)

        monkeypatch.setattr(library, name, run)


@pytest.fixture(autouse=True)
def _with_the_targets_kernels(request, monkeypatch):
    for value in request.node.callspec.params.values() if hasattr(request.node, "callspec") else ():
        for name, setting in value.environment.items() if isinstance(value, Target) else ():
            monkeypatch.setenv(name, setting)
