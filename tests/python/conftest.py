import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("checks")

from checks import Target  # noqa: E402

HAS_GPU = torch.cuda.is_available()
HAS_SM90 = HAS_GPU and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)

TARGETS = [Target("cpu", "portable")]
if HAS_GPU:
    TARGETS.append(Target("cuda", "portable"))
if HAS_SM90:
    TARGETS.append(Target("cuda", "sm90"))

# The fixtures that examples share hold no state.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a Hopper GPU, and is deselected without one")


def pytest_generate_tests(metafunc):
    """`target` is every device and back end here; `portable` is those that serve every option."""
    for name, targets in (("target", TARGETS), ("portable", [t for t in TARGETS if t.backend == "portable"])):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, targets, ids="-".join)


def pytest_collection_modifyitems(config, items):
    if not HAS_SM90:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
