"""Our own public functions spell out their keywords, and pass each of them on."""

import ast
import inspect
from pathlib import Path

import pytest
import torch

import spanattn
from spanattn._api import arguments
from spanattn._runtime.options import DEFAULT_OPTIONS
from spanattn.distributed import ContextParallel

Q = torch.zeros(1, 4, 2, 8)
# The record's other fields are filled in on the way down.
OPTIONS = [name for name in DEFAULT_OPTIONS._fields if name not in ("dropout_seed", "scale_tensor")]


def public_functions():
    for module in (spanattn, spanattn.masks, spanattn.distributed):
        for name in module.__all__:
            if inspect.isclass(value := getattr(module, name)):
                methods = inspect.getmembers(value, inspect.isfunction)
                yield from (method for own, method in methods if own == "__init__" or not own.startswith("_"))
            elif inspect.isfunction(value):
                yield value


def definitions_of(function):
    """The arguments of each of its overloads, and last its own."""
    tree = ast.parse(Path(inspect.getsourcefile(inspect.unwrap(function))).read_text())
    named = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == function.__name__]
    return [node.args for node in named]


def test_no_public_function_takes_arbitrary_keywords():
    functions = list(public_functions())
    assert {spanattn.explain, spanattn.masks.window, spanattn.masks.Mask.to_png, ContextParallel.attention} < {
        *functions
    }
    for function in functions:
        kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
        assert inspect.Parameter.VAR_KEYWORD not in kinds, function.__qualname__


@pytest.mark.parametrize(
    ("function", "varying"),
    [
        (spanattn.attention, "return_lse"),
        (spanattn.chunked_attention, "return_lse"),
        (ContextParallel.attention, "return_lse"),
        (spanattn.append, "q"),
    ],
)
def test_overloads_have_the_function_s_own_keywords(function, varying):
    def keywords(definition):
        assert definition.kwarg is None
        pairs = zip(definition.kwonlyargs, definition.kw_defaults, strict=True)
        return [(ast.unparse(name), ast.unparse(default)) for name, default in pairs if name.arg != varying]

    first, second, own = map(keywords, definitions_of(function))
    assert first == second == own


def in_context(**keywords):
    """It reads its options before it needs a group."""
    context = ContextParallel.__new__(ContextParallel)
    context._check_calls = False
    context.attention(Q, Q, Q, **keywords)


ENTRIES = {
    spanattn.attention: lambda **keywords: spanattn.attention(Q, Q, Q, **keywords),
    spanattn.explain: lambda **keywords: spanattn.explain(Q, Q, Q, **keywords),
    spanattn.chunked_attention: lambda **keywords: spanattn.chunked_attention(Q, [Q], [Q], **keywords),
    ContextParallel.attention: in_context,
}


OF_CACHES = {"k_scale", "v_scale", "cache_layout"}
TAKE_CACHES = {spanattn.attention, spanattn.explain}


@pytest.mark.parametrize(
    ("function", "name"),
    [(function, name) for function in ENTRIES for name in OPTIONS if name not in OF_CACHES or function in TAKE_CACHES],
    ids=lambda value: getattr(value, "__qualname__", value),
)
def test_each_option_has_the_record_s_default_and_is_read_when_given_alone(function, name, monkeypatch):
    def reader(name, value, q):
        raise LookupError(name, value)

    assert inspect.signature(function).parameters[name].default == getattr(DEFAULT_OPTIONS, name)
    monkeypatch.setitem(arguments._READERS, name, reader)
    with pytest.raises(LookupError) as read:
        ENTRIES[function](**{name: 0.25})
    assert read.value.args == (name, 0.25)
