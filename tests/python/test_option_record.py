"""All that follows from the fields of `Options`."""

from typing import Annotated, Literal, NamedTuple

import pytest
import torch
from torch import Tensor

from spanattn import portable
from spanattn._ops.schemas import attention_schemas
from spanattn._runtime.native_options import writer_of
from spanattn._runtime.options import FIELDS, Axes, Options, fields_of
from spanattn._runtime.views import view_of
from spanattn.masks._geometry import Geometry
from spanattn.masks._terms import Term

Q = torch.zeros(1, 4, 2, 8)


class Later(NamedTuple):
    flavour: Annotated[Literal["plain", "salted"], {"plain": 0, "salted": 1}] = "plain"
    weights: Annotated[Tensor | None, Axes.HEADS] = None
    ratio: float = 0.0
    is_strict: bool = False


def test_later_options_leave_the_operators_able_to_take_stored_calls():
    for schemas in zip(attention_schemas(FIELDS), attention_schemas(FIELDS + fields_of(Later)), strict=True):
        today, later = (torch._C.parse_schema(f"spanattn::{schema}") for schema in schemas)
        assert later.is_backward_compatible_with(today), later
        assert {argument.name: argument.default_value for argument in later.arguments[-4:]} == Later()._asdict()


def test_an_option_that_the_library_would_not_see_is_refused():
    with pytest.raises(TypeError, match="flavour has no field in spanattn_call"):
        writer_of(fields_of(Later)[0])


def test_a_tensor_must_say_how_parts_share_it():
    class Vague(NamedTuple):
        weights: Tensor | None = None

    with pytest.raises(TypeError, match="a tensor needs its axes"):
        fields_of(Vague)


def test_portable_does_not_read_an_unknown_term_as_a_dense_mask():
    geometry = Geometry(program=(Term(99, tensors=(torch.ones(4, 4, dtype=torch.bool),)),))
    with pytest.raises(ValueError, match="term of kind 99"):
        portable.forward(Q, Q, Q, geometry, Options())


def test_a_view_of_an_unknown_dtype_is_refused():
    with pytest.raises(TypeError, match=r"out is torch\.float8_e5m2"):
        view_of("out", Q.to(torch.float8_e5m2))
