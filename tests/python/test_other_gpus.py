"""GPUs that the tests never run on, simulated by describing the host as one."""

import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import reference
import spanattn
from spanattn import masks
from spanattn._runtime import (
    abi,
    architectures,
    choice,
    cudnn_calls,
    passes,
    portable_calls,
    self_check,
    triton_calls,
    views,
)
from spanattn._runtime.library import library
from spanattn.cli import main


@pytest.fixture
def radeon(monkeypatch):
    """Returns the calls that reach `triton`, which `portable` computes and its attribute `error` then spoils."""
    reached = mock.Mock(error=0.0)

    def forward(call, results, merges):
        reached(call)
        portable_calls.forward(call, results, merges).out.add_(reached.error)

    def backward(call, results, dout, dlse, gradients, wanted, accumulate):
        portable_calls.backward(call, results, dout, dlse, wanted, gradients, accumulate)

    def forget_devices():
        for cached in (views._input_tails, views._view_tail, choice._offered):
            cached.cache_clear()

    monkeypatch.setattr(torch.version, "hip", "7.0")
    code = views.device_code(torch.device("cuda", 0))
    monkeypatch.setattr(views, "device_code", lambda _: code)
    monkeypatch.setattr(choice, "architecture_of", lambda _: "gfx1100")
    monkeypatch.setattr(choice, "why_no_triton", lambda _: "")
    monkeypatch.setattr(triton_calls, "forward", forward)
    monkeypatch.setattr(triton_calls, "backward", backward)
    monkeypatch.setattr(triton_calls, "forward_tile", lambda _: (64, 32))
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(passes, "_warned", set())
    for name in ("spanattn_plan", "spanattn_forward", "spanattn_backward"):
        monkeypatch.setattr(library, name, mock.Mock(side_effect=AssertionError("a native kernel was reached")))
    forget_devices()
    yield reached
    forget_devices()


def warnings_of_two_calls(dtype=torch.float32, **options):
    q, k, v = torch.randn(3, 1, 30, 2, 8, dtype=dtype)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            out = spanattn.attention(q, k, v, masks.causal(), **options)
    exact = reference.attention(q.double(), k.double(), v.double(), reference.causal(30, 30))[0]
    torch.testing.assert_close(out, exact.to(dtype))
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("hip", "name"), [("7.0", "gfx942"), (None, "sm_94")])
def test_a_rocm_device_is_not_taken_for_nvidias(monkeypatch, hip, name):
    gpu = SimpleNamespace(major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert architectures.architecture_of.__wrapped__(torch.device("cuda", 0)) == name
    assert views.device_code(torch.device("cuda", 0)) == (abi.OTHER_DEVICE if hip else abi.CUDA, 0)


def test_rocm_gets_triton_which_is_checked_once(radeon):
    state = torch.get_rng_state()
    q = torch.zeros(1, 30, 2, 8)
    assert spanattn.explain(q, q, q).backend == "triton"
    assert radeon.call_count == 2  # with gradients, and without
    assert torch.equal(torch.get_rng_state(), state)
    assert warnings_of_two_calls() == []
    assert radeon.call_count == 4
    assert warnings_of_two_calls(softcap=1e4) == []
    assert radeon.call_count == 7


@pytest.mark.parametrize("error", [0.01, torch.nan])
def test_a_wrong_kernel_is_named_once_and_replaced(radeon, error):
    radeon.error = error
    (message,) = warnings_of_two_calls()
    assert "slow portable back end: triton failed its self-check on cpu" in message
    assert radeon.call_count == 1
    with pytest.raises(ValueError, match=r"^the forced backend triton failed its self-check.*out is off by"):
        warnings_of_two_calls(backend="triton")


def test_so_is_one_that_does_not_compile(radeon):
    radeon.side_effect = RuntimeError("unsupported target")
    (message,) = warnings_of_two_calls()
    assert message.endswith("RuntimeError: unsupported target")


def test_chunks_do_not_run_forward_on_a_kernel_whose_backward_pass_is_wrong(radeon, monkeypatch):
    monkeypatch.setattr(self_check, "first_use", lambda case: "dq is off" if case.has_gradients else "")
    q, k, v = torch.randn(3, 1, 30, 2, 8)
    spanattn.chunked_attention(q, k.chunk(2, 1), v.chunk(2, 1))
    assert radeon.call_count == 2
    with pytest.warns(match="dq is off"):
        spanattn.chunked_attention(q.requires_grad_(), k.chunk(2, 1), v.chunk(2, 1))
    assert radeon.call_count == 2


def test_what_triton_lacks_is_named(radeon):
    (message,) = warnings_of_two_calls(torch.float64)
    assert message.endswith("triton does not support float64")


def test_an_old_triton_is_named(monkeypatch):
    monkeypatch.setattr(architectures, "architecture_of", lambda _: "gfx928")
    monkeypatch.setattr(architectures, "find_spec", lambda _: True)
    for version, reason in (("3.1.0", "and this is 3.1.0"), ("3.10.0+vendor", "")):
        monkeypatch.setattr(architectures, "import_module", lambda _, own=version: SimpleNamespace(__version__=own))
        why = architectures.why_no_triton.__wrapped__(torch.device("cuda", 0))
        assert why.endswith(reason)
        assert bool(why) == bool(reason)


@pytest.mark.parametrize(("version", "checks"), [("3.6.0", 0), ("3.9.0", 1)])
def test_hopper_checks_only_an_untested_triton(radeon, monkeypatch, version, checks):
    monkeypatch.setattr(choice, "architecture_of", lambda _: "sm_90")
    monkeypatch.setattr(choice, "has_been_tested", architectures.has_been_tested.__wrapped__)
    monkeypatch.setattr(architectures, "import_module", lambda _: SimpleNamespace(__version__=version))
    assert warnings_of_two_calls() == []
    assert radeon.call_count == 2 + checks


def test_a_b200_gives_cudnn_the_calls_that_want_only_out(radeon, monkeypatch):
    cudnn = mock.Mock(side_effect=lambda call: portable_calls.forward(call, passes.Wanted(), False).out)
    monkeypatch.setattr(choice, "architecture_of", lambda _: "sm_100")
    monkeypatch.setattr(cudnn_calls, "serves", lambda call: True)
    monkeypatch.setattr(cudnn_calls, "forward", cudnn)
    assert warnings_of_two_calls() == []
    assert (cudnn.call_count, radeon.call_count) == (3, 1)
    q = torch.zeros(1, 30, 2, 8)
    assert spanattn.explain(q, q, q).backend == "cudnn"
    assert spanattn.explain(q, q, q, return_lse=True).backend == "triton"
    assert spanattn.explain(q, q, q, backend="triton").backend == "triton"


@pytest.mark.parametrize(
    "kind",
    [
        {"has_gradients": True, "options": self_check.SCORE_OPTIONS},
        {"decodes": True, "is_paged": True, "has_float8_keys": True},
        {"has_gradients": True, "is_listed": True},
        {"precision": "8bit"},
        {"is_paged": True},
    ],
    ids=["options", "cache", "lists", "8bit", "paged"],
)
def test_native_kernels_pass_the_self_check(native, kind):
    if native.backend == "triton" and kind.keys() & {"has_float8_keys", "is_listed"}:
        pytest.skip("triton has no such kernel")
    case = self_check.Case(native.backend, native.randn(1).device, torch.bfloat16, 64, 64, **kind)
    assert not self_check.check(case).failure


def test_the_check_command_reports_each_case_and_fails_with_one(capsys):
    outcomes = [self_check.Outcome(0.5, "dq is off by 0.5"), *[self_check.Outcome(1e-3, "")] * 5]
    with mock.patch.object(self_check, "check", side_effect=outcomes):
        assert main(["check", "--device", "cpu"]) == 1
    assert "FAILED: dq is off by 0.5" in capsys.readouterr().out
    assert main(["check", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.endswith("6 passed, 0 failed, 0 not run\n")
