"""sm90's kernels that have only one option."""

from functools import partial

import pytest
import torch

import reference
from checks import Target, assert_identical, assert_l2_close, kernels_among
from spanattn import masks

pytestmark = [pytest.mark.hopper, pytest.mark.filterwarnings("error:spanattn falls back")]

SM90 = Target("cuda", "sm90")
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def seeded(*arguments, **options):
    torch.manual_seed(3)
    return SM90.run(*arguments, **options)


@DTYPES
@pytest.mark.parametrize(
    ("kernel", "size", "options"),
    [
        ("kHead64OnlyAlibi", 64, {"alibi_slopes": [0.3, 0.01, 0.0, 0.001]}),
        ("kHead128OnlyAlibi", 128, {"alibi_slopes": [0.3, 0.01, 0.0, 0.001]}),
        ("kHead128OnlySoftcap", 128, {"softcap": 2.0, "sinks": [0.0, 9.0, -3.0, 1.0]}),
        ("kHead128OnlySoftcap", 128, {"softcap": 1e4}),
        ("kHead256OnlySoftcap", 256, {"softcap": 2.0}),
        ("kHead64OnlyDropout", 64, {"dropout_p": 0.9}),
        ("kHead64OnlyDropout", 64, {"dropout_p": 1e-9}),
        ("kHead128OnlyDropout", 128, {"dropout_p": 0.1}),
        ("kHead128OnlyDropout", 128, {"dropout_p": 1 - 1e-6}),
    ],
    ids=str,
)
@pytest.mark.parametrize("key_heads", [4, 1])
def test_they_give_the_general_kernels_bits_on_the_gpu(kernel, size, options, key_heads, dtype):
    q, k, v = SM90.inputs(None, 1300, 1711, 4, key_heads, size, dtype=dtype)
    mask = masks.packed([0, 333, 1300], [0, 1001, 1711]) & masks.causal()
    hides_nothing = masks.blocks(torch.ones(11, 14, dtype=torch.bool, device="cuda"))
    run = partial(seeded, q, k, v, **options)
    assert kernels_among([kernel, "General"], partial(run, mask)) == [kernel]
    assert kernels_among([kernel, "General"], partial(run, mask & hides_nothing)) == ["General"]
    assert_identical(run(mask), run(mask & hides_nothing))


@DTYPES
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("shape", [(2, 4, 300, 520), (1, 1, 1, 520), (4, 300, 640)], ids=str)
@pytest.mark.parametrize("as_mask", [False, True])
def test_an_addend_gives_the_same_bits_however_it_lies_on_the_gpu(size, shape, as_mask, dtype):
    def run(addend):
        if as_mask:
            return SM90.run(q, k, v, mask & masks.dense(addend))
        return SM90.run(q, k, v, mask, bias=addend)

    q, k, v = SM90.inputs(2, 300, 520, 4, 2, size, dtype=dtype)
    mask, visible = masks.causal(), reference.causal(300, 520)
    bias = SM90.randn(*shape, dtype=dtype)[..., :520]
    expected = SM90.check(q, k, v, mask, visible, bias=bias)[:2]
    misaligned = torch.nn.functional.pad(bias, (1, 0))[..., 1:]
    for addend in (bias, misaligned, bias.float(), bias.mT.contiguous().mT):
        assert_identical(run(addend)[:2], expected)


@DTYPES
@pytest.mark.parametrize("size", [64, 96, 128, 192, 256])
@pytest.mark.parametrize("is_causal", [False, True])
def test_sinks_need_no_general_kernel_on_the_gpu(size, is_causal, dtype):
    q, k, v = SM90.inputs(1, 2100, 2100, 10, 5, size, 128 if size == 192 else size, dtype)
    mask = (masks.causal(), reference.causal(2100, 2100)) if is_causal else ()
    check = partial(SM90.check, q, k, v, *mask, sinks=5 + 3 * SM90.randn(10))
    assert not kernels_among(["General"], check)


@DTYPES
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("key_heads", [8, 1])
@pytest.mark.parametrize("p", [1e-9, 0.1, 0.9])
@pytest.mark.parametrize("has_pattern", [False, True])
def test_backward_they_drop_what_the_general_kernel_drops_on_the_gpu(size, key_heads, p, has_pattern, dtype):
    """The sequences' last tiles start inside a block of draws, on both axes."""
    q, k, v = SM90.inputs(None, 1300, 1711, 8, key_heads, size, dtype=dtype)
    mask = masks.packed([0, 333, 1300], [0, 1001, 1711]) & masks.causal()
    if has_pattern:
        mask &= masks.blocks(torch.rand(21, 27, device="cuda") < 0.6, 64)
    run = partial(seeded, 3 * q, k, v, mask, dout=torch.randn_like(q), dropout_p=p)
    general = partial(run, alibi_slopes=[0.0] * 8)
    names = [f"kBackward{size}OnlyDropout", f"kBackward{size}General"]
    assert [kernels_among(names, each) for each in (run, general)] == [names[:1], names[1:]]
    for name, result, expected in zip(("dq", "dk", "dv"), run()[2:], general()[2:], strict=True):
        assert_l2_close(result, expected.double(), dtype, name)


@DTYPES
@pytest.mark.parametrize("softcap", [1.0, 50.0, 1e4])
@pytest.mark.parametrize("key_heads", [6, 2])
def test_the_widest_heads_backward_pass_with_a_softcap_on_the_gpu(softcap, key_heads, dtype):
    q, k, v = SM90.inputs(1, 2100, 2200, 6, key_heads, 256, dtype=dtype)
    check = partial(SM90.check, q, k, v, masks.causal(), reference.causal(2100, 2200), softcap=softcap)
    assert kernels_among(["kBackward256OnlySoftcap"], check)
