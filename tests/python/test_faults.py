"""Bad values on the host, and what `portable` does about them on a GPU, which needs none to work out."""

import random
import re

import pytest
import torch

import spanattn
from bad_values import APPENDS, CASES, GOOD_APPEND, WITH_GRADIENTS, assert_gradients_spoiled, assert_spoiled
from checks import Target
from spanattn import masks
from spanattn._runtime import portable_calls
from spanattn._runtime.key_sources import Pages
from spanattn._runtime.library import library
from spanattn._runtime.new_tokens import NewTokens
from spanattn.masks._geometry import Extent, Geometry, Part
from spanattn.portable._append import findings_of
from spanattn.portable._audit import Audit
from spanattn.portable._findings import describe, first_fault

HOST = Target("cpu", "portable")


def audit_of(q, k, mask, page_table=None, first_slots=None):
    pages = None if page_table is None else Pages(page_table, first_slots)
    return Audit(q, k, Geometry.of(mask._terms), pages)


def message_of(findings):
    return describe(first_fault(findings).tolist())


def refusal_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except ValueError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_portable_finds_what_the_host_refuses(case):
    q, k, v = case.inputs(HOST)
    for value in (case.good, case.bad):
        arguments = case.arguments(torch.tensor, value)
        message = message_of(audit_of(q, k, **arguments).findings)
        assert message == refusal_of(spanattn.attention, q, k, v, **arguments)
    assert re.search(case.message, message)


@pytest.mark.parametrize("name", CASES)
def test_portable_spoils_the_affected_rows_alone(name, monkeypatch):
    # As on a GPU, the host refuses nothing and the call is audited.
    for function in ("spanattn_check_mask", "spanattn_check_pages"):
        monkeypatch.setattr(library, function, lambda *_: 0)
    monkeypatch.setattr(portable_calls, "_audit", Audit)
    case = CASES[name]
    inputs = case.inputs(HOST)
    dout = torch.randn_like(inputs[0]) if name in WITH_GRADIENTS else None
    clean, results = (HOST.run(*inputs, dout=dout, **case.arguments(torch.tensor, v)) for v in (case.good, case.bad))
    for result, expected in zip(results[:2], clean[:2], strict=True):
        assert_spoiled(result, expected, case.spoiled_rows("cpu"))
    if dout is not None:
        assert_gradients_spoiled(results[2:], clean[2:], name)


def test_portable_and_the_library_agree_on_the_pages_in_use():
    rng, refusals = random.Random(0), 0
    q, cache = torch.zeros(1, 6, 1, 1), torch.zeros(2, 3, 1, 1)
    for _ in range(300):
        first, second = (masks.window(rng.randint(0, 5), rng.randint(0, 2)) for _ in range(2))
        band = rng.choice([first, first & second, first | second, first & masks.causal("top_left")])
        table = torch.zeros(1, 5, dtype=torch.int32)
        table[0, rng.randrange(5)] = 2
        arguments = {
            "mask": masks.padded(torch.tensor([rng.randint(0, 6)]), torch.tensor([rng.randint(0, 15)])) & band,
            "page_table": table,
            "first_slots": torch.tensor([rng.randint(0, 2)]),
        }
        refusal = refusal_of(spanattn.attention, q, cache, cache, **arguments)
        assert message_of(audit_of(q, cache, **arguments).findings) == refusal
        refusals += bool(refusal)
    assert 50 < refusals < 250


def test_portable_spoils_a_parts_own_tokens():
    geometry = Geometry.of(masks.packed(torch.tensor([0, 4, 11]), torch.tensor([0, 8, 12]))._terms)
    part = Part(Extent(1, 10, 12, 1), range(2, 8), range(5, 9), range(1))
    q, k = torch.zeros(1, 6, 1, 1), torch.zeros(1, 4, 1, 1)
    Audit(q, k, geometry.narrowed(part)).spoil([q], [k])
    assert q.isnan().flatten().tolist() == [False] * 2 + [True] * 4
    assert k.isnan().flatten().tolist() == [False] * 3 + [True]


@pytest.mark.parametrize(("changes", "message"), [({}, "^$"), *APPENDS.values()], ids=["good", *APPENDS])
def test_portable_finds_the_appends_that_the_host_refuses(changes, message):
    tensors = (*torch.zeros(2, 4, 16, 1, 2), *torch.zeros(2, 2, 1, 1, 2))
    arguments = {name: torch.tensor(values) for name, values in {**GOOD_APPEND, **changes}.items()}
    arguments["rotary_cos"] = arguments["rotary_sin"] = torch.zeros(40, 1)
    refusal = refusal_of(spanattn.append, *tensors, **arguments)
    assert re.search(message, refusal)
    assert message_of(findings_of(NewTokens(*tensors, **arguments))) == refusal
