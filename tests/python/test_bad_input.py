"""Bad input gets a ValueError or TypeError that names the argument."""

import math

import pytest
import torch

import spanattn
from spanattn import masks

SHAPES = {"q": (2, 3, 4, 8), "k": (2, 5, 2, 8), "v": (2, 5, 2, 8)}


def attend(target, **changes):
    """A valid call but for the changes; a tuple stands for a tensor of that shape."""
    arguments = {**SHAPES, **changes}
    arguments = {name: target.randn(*value) if type(value) is tuple else value for name, value in arguments.items()}
    return spanattn.attention(**{"backend": target.backend, **arguments})


def test_the_unchanged_call_is_valid(target):
    assert attend(target).shape == SHAPES["q"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": (3, 8)}, r"^q .*\[3, 8\]"),
        ({"k": (1, 2, 5, 2, 8)}, r"^k .*\[1, 2, 5, 2, 8\]"),
        ({"k": (5, 2, 8)}, r"^k .*batch"),
        ({"v": (3, 5, 2, 8)}, r"^v .*batch"),
        ({"k": (2, 5, 2, 16)}, r"^k .*16.*8"),
        ({"v": (2, 6, 2, 8)}, r"^v .*6.*5"),
        ({"v": (2, 5, 4, 8)}, r"^v .*4.*2"),
        ({"q": (2, 3, 3, 8)}, r"^q .*3.*2.*multiple"),
        ({"scale": math.nan}, "^scale .*finite"),
        ({"scale": math.inf}, "^scale .*finite"),
        ({"scale": 1e39}, "^scale .*finite"),
        ({"scale": -3e38}, "^scale .*finite"),
        ({"softcap": -1.0}, "^softcap .*-1"),
        ({"dropout_p": 1.0}, "^dropout_p .*1"),
        ({"dropout_p": -0.1}, "^dropout_p .*-0.1"),
        ({"dropout_p": math.nan}, "^dropout_p"),
        ({"bias": (3, 4)}, r"^bias .*\[3, 4\].*\[2, 4, 3, 5\]"),
        ({"bias": (1, 2, 4, 3, 5)}, "^bias"),
        ({"alibi_slopes": (2,)}, "^alibi_slopes .*4 heads"),
        ({"alibi_slopes": (3, 4)}, "^alibi_slopes .*3.*2"),
        ({"sinks": (4, 3)}, "^sinks .*4 heads"),
        ({"backend": "fastest"}, "^backend .*fastest"),
    ],
    ids=str,
)
def test_bad_values(target, changes, message):
    with pytest.raises(ValueError, match=message):
        attend(target, **changes)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", [[1.0]]),
        ("v", None),
        ("mask", torch.ones(3, 5, dtype=torch.bool)),
        ("scale", "large"),
        ("bias", 1.0),
        ("sinks", "none"),
        ("out_dtype", "float32"),
        ("out_dtype", torch.int32),
        ("out_dtype", torch.float64),
        ("backend", 90),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_bad_types(target, name, value):
    with pytest.raises(TypeError, match=f"^{name} "):
        attend(target, **{name: value})


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("q", torch.int32), ("q", torch.complex64), ("k", torch.bfloat16), ("v", torch.float64), ("bias", torch.bool)],
    ids=str,
)
def test_bad_dtypes(target, name, dtype):
    with pytest.raises(TypeError, match=f"^{name} .*{str(dtype).removeprefix('torch.')}"):
        attend(target, **{name: target.randn(*SHAPES.get(name, (3, 5)), dtype=dtype)})


@pytest.mark.parametrize(
    ("make_mask", "message"),
    [
        (lambda: masks.packed([0, 3], [0, 5]), "batch"),
        (lambda: masks.padded(q_lens=[1, 2, 3]), "^q_lens"),
        (lambda: masks.padded(q_lens=[1, 4]), r"^q_lens\[1\] is 4.*3"),
        (lambda: masks.padded(k_lens=[-1, 4]), r"^k_lens\[0\] is -1"),
        (lambda: masks.spans([[0, 4]], [[0, 5]]), r"^q_ranges\[0\].*3"),
        (lambda: masks.spans([[0, 3]], [[4, 2]]), r"^k_ranges\[0\]"),
        (lambda: masks.spans([0, 3], [0, 5]), "^q_ranges"),
        (lambda: masks.spans([[0, 3]], [[0, 5], [0, 1]]), "^k_ranges"),
        (lambda: masks.spans([[0, 3]], [[0, 5]], [4]), r"^kinds\[0\] is 4"),
        (lambda: masks.spans([[0, 3]], [[0, 5]], [0, 0]), "^kinds"),
        (lambda: masks.blocks([[True, True]]), r"^keep .*\[1, 2\]"),
        (lambda: masks.blocks([[[True]]] * 2), "^keep"),
        (lambda: masks.blocks([True]), "^keep"),
        (lambda: masks.blocks([[True]], 0), "^block_size"),
        (lambda: masks.blocks([[True]], (1, 2, 3)), "^block_size"),
        (lambda: masks.dense(torch.ones(5, 3)), r"mask .*\[5, 3\]"),
        (lambda: masks.neighborhood(100, 2), "100 tokens"),
        (lambda: masks.neighborhood(20, 21), "frames"),
        (lambda: masks.neighborhood(20, 0), "frames"),
        (lambda: masks.neighborhood(2000, 2, coefficient=[1, 1, 1]), "coefficient"),
        (lambda: masks.causal("left"), "^align .*left"),
        (lambda: masks.causal() | masks.packed([0, 3]), "packed"),
        (lambda: (masks.padded([1, 2]) & masks.causal()) | masks.causal(), "padded"),
        (lambda: masks.causal() | masks.dense([True]), "dense"),
    ],
)
def test_masks_with_bad_values(target, make_mask, message):
    with pytest.raises(ValueError, match=message):
        attend(target, mask=make_mask())


@pytest.mark.parametrize(
    ("cu_q", "cu_k", "message"),
    [
        ([0, 2, 1], [0, 2, 5], r"^cu_seqlens_q\[2\] is 1"),
        ([0, 3], [0, 6], r"^cu_seqlens_k\[1\] is 6.*5"),
        ([-1, 3], [0, 5], r"^cu_seqlens_q\[0\] is -1"),
        ([0, 3], [0, 2**32 + 1], r"^cu_seqlens_k\[1\]"),
        ([0, 3], [0, 2, 5], "^cu_seqlens_k"),
        ([[0, 3]], [[0, 5]], "^cu_seqlens_q"),
        ([], [], "^cu_seqlens_q"),
    ],
    ids=str,
)
def test_bad_packings(target, cu_q, cu_k, message):
    with pytest.raises(ValueError, match=message):
        target.attention(*target.inputs(None, 3, 5), masks.packed(cu_q, cu_k))


@pytest.mark.parametrize(
    ("make_mask", "name"),
    [
        (lambda: masks.packed([0.0, 3.0]), "cu_seqlens_q"),
        (lambda: masks.padded(k_lens=torch.ones(2, dtype=torch.bool)), "k_lens"),
        (lambda: masks.spans([[0, 1], [2]], [[0, 1]]), "q_ranges"),
        (lambda: masks.blocks(torch.ones(1, 1)), "keep"),
        (lambda: masks.blocks([[True]], 1.5), "block_size"),
        (lambda: masks.dense(torch.ones(3, 5, dtype=torch.int64)), "mask"),
        (lambda: masks.window(1.5, 0), "left"),
        (lambda: masks.neighborhood(100, "2"), "num_frames"),
    ],
)
def test_masks_of_bad_types(make_mask, name):
    with pytest.raises(TypeError, match=f"^{name} "):
        make_mask()


def test_too_many_tokens_are_refused_at_once(target):
    q, k, _ = target.inputs(1, 1, 1)
    with pytest.raises(ValueError, match=r"^k .*2\^31"):
        target.attention(q, *[k.expand(-1, 2**31, -1, -1)] * 2)


def test_slopes_that_want_a_gradient_are_refused(target):
    with pytest.raises(ValueError, match=r"^alibi_slopes .*gradient"):
        attend(target, alibi_slopes=target.randn(4).requires_grad_())


def test_a_forced_backend_that_cannot_run_on_the_device_raises():
    q = torch.zeros(1, 4, 1, 64, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="sm90 cannot run on cpu"):
        spanattn.attention(q, q, q, backend="sm90")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k", "v", "bias"])
def test_tensors_on_another_device(target, name):
    other = "cuda" if target.device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"^{name} is on {other}"):
        attend(target, **{name: target.randn(*SHAPES.get(name, (3, 5))).to(other)})


def test_derivatives_that_do_not_exist_raise_rather_than_vanish(target):
    q, k, v = target.inputs(1, 8, 8)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(target.attention(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda x: target.attention(x, k, v), (q,), (q,))
