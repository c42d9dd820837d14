"""Compares a back end with `portable` on a small case, for GPUs that the tests have never run on."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanattn import masks
from spanattn._runtime import cudnn_calls, faults
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.key_sources import CONTIGUOUS, Contiguous, KeySource, Pages
from spanattn._runtime.options import Options, Precision
from spanattn._runtime.placing import place_terms
from spanattn._runtime.results import Results, Wanted
from spanattn._runtime.streams import is_capturing
from spanattn.masks._terms import lists_of

SCORE_OPTIONS = ("bias", "softcap", "alibi_slopes", "sinks", "dropout_p")
# Relative L2 errors. They are several times what rounding gives, and far below what a wrong kernel does.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4}
_EIGHT_BIT_TOLERANCE = 0.15
# Enough for whole and ragged tiles of every size.
_BATCH, _QUERIES, _KEYS, _HEADS, _KEY_HEADS, _PAGE = 2, 200, 400, 4, 2, 16
_FEW_QUERIES = 16

_verdicts: dict[Case, str] = {}
_checking = threading.local()


class Case(NamedTuple):
    """What decides a call's kernel."""

    backend: str
    device: torch.device
    dtype: torch.dtype
    head_size: int
    value_size: int
    has_gradients: bool = False
    options: tuple[str, ...] = ()  # of `SCORE_OPTIONS`
    decodes: bool = False
    is_paged: bool = False
    is_listed: bool = False
    has_float8_keys: bool = False
    precision: Precision = "full"

    @staticmethod
    def like(call: PlacedCall, backend: str, has_gradients: bool) -> Case:
        q, k, v, placement, options, source = call
        is_paged, has_float8_keys = not isinstance(source, Contiguous), k.dtype != q.dtype
        return Case(
            *(backend, q.device, q.dtype, q.shape[-1], v.shape[-1]),
            has_gradients=has_gradients and not (is_paged or has_float8_keys or options.precision == "8bit"),
            options=tuple([name for name in SCORE_OPTIONS if _is_set(getattr(options, name))]),
            decodes=q.shape[-3] <= _FEW_QUERIES,
            is_paged=is_paged,
            is_listed=placement is not None and lists_of(placement.terms) is not None,
            has_float8_keys=has_float8_keys,
            precision=options.precision,
        )


def first_use(case: Case) -> str:
    """Why the case failed, or nothing. It waits for the device once, and so cannot run while a graph is captured."""
    if getattr(_checking, "is_on", False):
        return ""
    if (verdict := _verdicts.get(case)) is None:
        if is_capturing(case.device):
            return ""
        faults.raise_earlier(case.device)  # which is no fault of this kernel
        verdict = _verdicts[case] = check(case).failure
    return verdict


class Outcome(NamedTuple):
    error: float  # the largest of any result
    failure: str  # empty if it passed


def check(case: Case) -> Outcome:
    _checking.is_on = True
    try:
        with torch.no_grad(), torch._C._DisableAutocast():
            errors = _errors(case)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler for other hardware may raise anything
        last_line = str(error).strip().rpartition("\n")[2]
        return Outcome(torch.nan, f"{type(error).__name__}: {last_line}")
    finally:
        _checking.is_on = False
    tolerance = _EIGHT_BIT_TOLERANCE if case.precision == "8bit" else _TOLERANCES[case.dtype]
    for name, size in errors.items():
        if not size <= tolerance:
            return Outcome(size, f"{name} is off by {size:.2g}")
    return Outcome(max(errors.values()), "")


def _is_set(option: Tensor | float | None) -> bool:
    return isinstance(option, Tensor) or bool(option)


def _errors(case: Case) -> dict[str, float]:
    from spanattn._runtime import passes  # which calls this module

    call = _small_call(case)

    def run(backend: str, with_gradients: bool) -> dict[str, Tensor]:
        forced = call._replace(options=call.options._replace(backend=backend))
        results: Results = passes.forward(forced, Wanted(with_gradients, False, with_gradients, with_gradients))
        gradients = passes.backward(forced, results, dout) if with_gradients else []
        return dict(zip(("out", "dq", "dk", "dv"), (results.out, *gradients), strict=False))

    dout = _random(case, 0, *call.q.shape[:-1], case.value_size)
    expected = run("portable", case.has_gradients)
    got = {"out": cudnn_calls.forward(call)} if case.backend == "cudnn" else run(case.backend, case.has_gradients)
    return {
        name: float((tensor.float() - expected[name].float()).norm() / expected[name].float().norm())
        for name, tensor in got.items()
    }


def _random(case: Case, seed: int, *shape: int) -> Tensor:
    """It leaves the program's own generators alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(case.device, case.dtype)


def _small_call(case: Case) -> PlacedCall:
    queries = _KEYS if case.backend == "cudnn" else _FEW_QUERIES // 4 if case.decodes else _QUERIES
    q = _random(case, 1, _BATCH, queries, _HEADS, case.head_size)
    k = _random(case, 2, _BATCH, _KEYS, _KEY_HEADS, case.head_size)
    v = _random(case, 3, _BATCH, _KEYS, _KEY_HEADS, case.value_size)
    if case.has_float8_keys:
        k, v = (tensor.to(torch.float8_e4m3fn) for tensor in (k, v))
    source: KeySource = CONTIGUOUS
    if case.is_paged:
        k, v = (tensor.view(-1, _PAGE, *tensor.shape[2:]) for tensor in (k, v))
        source = Pages(torch.arange(len(k), dtype=torch.int32, device=case.device).flip(0).view(_BATCH, -1), None)

    mask = masks.causal()
    if case.backend != "cudnn":
        mask &= masks.padded([queries, queries - 3], [_KEYS, _KEYS - 37])
    if case.is_listed:
        mask &= masks.indices(_random(case, 4, _BATCH, queries, 1, _KEYS).argsort(-1)[..., :70].int())

    values: dict[str, Any] = {
        "bias": _random(case, 5, queries, _KEYS),
        "softcap": 5.0,
        "alibi_slopes": _random(case, 6, _HEADS).float().abs() / 64,
        "sinks": _random(case, 7, _HEADS).float(),
        "dropout_p": 0.25,
    }
    seed = torch.tensor([8], device=case.device) if "dropout_p" in case.options else None
    options = Options(dropout_seed=seed, precision=case.precision, **{name: values[name] for name in case.options})
    return place_terms(q, k, v, mask._terms, options, source)
