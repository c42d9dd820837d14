"""A mask that can be read in two ways raises, and each spelling that the message offers gives that reading."""

import numpy as np
import pytest
import torch

import reference
import spanattn
from spanattn import masks
from spanattn.masks import _lenient


def test_one_positional_tensor_pads_both_axes(target):
    layout = ([10, 16], [10, 16], 16, 16)
    mask = masks.padded(target.tensor([10, 16])) & masks.causal()
    visible = reference.padded(*layout, reference.causal)
    assert visible[0, 0].sum() == 55
    target.check(*target.inputs(2, 16, 16), mask, visible, inside=reference.padded(*layout))


def test_it_raises_where_the_axes_differ(target):
    with pytest.raises(ValueError, match=r"4 queries and 16 keys.*padded\(k_lens=lens\).*padded\(q_lens=lens\)"):
        target.attention(*target.inputs(1, 4, 16), masks.padded(target.tensor([3])))


def test_the_other_ways_to_give_lengths():
    both, queries = reference.padded([3], [5], 4, 6), reference.padded([3], [6], 4, 6)
    for mask in (masks.padded([3], [5]), masks.padded([3], k_lens=[5]), masks.padded(q_lens=[3], k_lens=[5])):
        assert torch.equal(mask.to_dense(4, 6), both)
    for mask in (masks.padded([3], None), masks.padded(q_lens=[3])):
        assert torch.equal(mask.to_dense(4, 6), queries)
    assert torch.equal(masks.padded(None, [5]).to_dense(4, 6), reference.padded([4], [5], 4, 6))
    with pytest.raises(TypeError, match=r"^q_lens is given twice"):
        masks.padded([3], q_lens=[3])


SHIFTED = {
    "causal": masks.causal(),
    "window": masks.window(3, None),
    "union": masks.window(1, 1) | masks.spans([[0, 16]], [[0, 2]]),
    "packed": masks.packed([0, 4, 16]) & masks.causal(),
}


@pytest.mark.parametrize("side", ["q_lens", "k_lens"])
@pytest.mark.parametrize("band", SHIFTED)
def test_lengths_of_one_axis_would_shift_a_band(target, side, band):
    mask, (q, k, v) = masks.padded(**{side: target.tensor([10])}) & SHIFTED[band], target.inputs(1, 16, 16)
    for attempt in (
        lambda: target.attention(q, k, v, mask),
        lambda: target.attention(q, k, v, mask.frozen()),
        lambda: target.run(q, k, v, mask, dout=q),
        lambda: spanattn.chunked_attention(q, k.split(5, 1), v.split(5, 1), mask),
        lambda: spanattn.explain(q, k, v, mask),
        lambda: mask.to_dense(16, 16),
    ):
        with pytest.raises(ValueError, match=rf'only {side}.*padded\(lens\).*_lens too.*align="top_left"'):
            attempt()


def test_they_would_shift_alibi_too(target):
    mask, inputs = masks.padded(k_lens=[10]), target.inputs(1, 16, 16)
    target.attention(*inputs, mask)
    with pytest.raises(ValueError, match=r"only k_lens.*ALiBi.*padded\(lens\).*q_lens too"):
        target.attention(*inputs, mask, alibi_slopes=[0.5, 0.25])


def test_compiled_code_raises_too(cpu):
    def layer(q, lengths):
        return cpu.attention(q, q, q, masks.padded(k_lens=lengths) & masks.causal())

    with pytest.raises(ValueError, match="only k_lens"):
        torch.compile(layer, fullgraph=True, backend="aot_eager")(cpu.randn(1, 16, 2, 8), torch.tensor([10]))


def top_left_window(q_len, k_len):
    return reference.causal_top_left(q_len, k_len).triu(-3)


@pytest.mark.parametrize(
    ("mask", "rule"),
    [
        (masks.padded(k_lens=[10]), reference.everything),
        (masks.padded(k_lens=[10]) & masks.window(None, None), reference.everything),
        (masks.padded(k_lens=[10]) & masks.causal("top_left"), reference.causal_top_left),
        (masks.padded(k_lens=[10]) & masks.window(3, 0, align="top_left"), top_left_window),
        (masks.padded([16], [10]) & masks.causal(), reference.causal),
        (masks.padded(k_lens=[10]) & masks.padded(q_lens=[16]) & masks.causal(), reference.causal),
        (_lenient.padded(k_lens=[10]) & masks.causal(), reference.causal),
    ],
)
def test_lengths_with_one_reading(target, mask, rule):
    target.check(*target.inputs(1, 16, 16), mask, reference.padded([16], [10], 16, 16, rule))


@pytest.mark.parametrize(("q_len", "k_len"), [(1, 1), (4, 16)])
def test_decoding_needs_only_the_keys_lengths(target, q_len, k_len):
    visible = reference.padded([q_len] * 2, [0, k_len], q_len, k_len, reference.causal)
    target.check(*target.inputs(2, q_len, k_len), masks.padded(k_lens=[0, k_len]) & masks.causal(), visible)


def test_so_does_a_paged_call(target):
    q, k, v = target.inputs(1, 16, 16)
    paged = target.attention(q, k, v, masks.padded(k_lens=[10]) & masks.causal(), page_table=[[0]])
    torch.testing.assert_close(paged, target.attention(q, k, v, masks.padded([16], [10]) & masks.causal()))


@pytest.mark.parametrize("misuse", [bool, lambda mask: mask and masks.causal(), lambda mask: mask or masks.causal()])
def test_a_mask_has_no_truth(misuse):
    with pytest.raises(TypeError, match=r"a & b.*a \| b"):
        misuse(masks.packed([0, 4]))


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((-1, 0), r"^left is -1.*window\(None, 0\)"),
        ((-1, -1), r"^left is -1.*window\(None, None\)"),
        ((-1, 5), r"^left is -1.*window\(None, 5\).*window\(0, 4, shift=1\)"),
        ((-1, None), r"^left is -1.*window\(None, None\).*window\(0, None, shift=1\)"),
        ((-8, 0), r"no key.*window\(8, 0\).*None"),
        ((0, -1), r"no key.*None"),
    ],
)
def test_windows_that_flash_attention_reads_otherwise(bounds, message):
    with pytest.raises(ValueError, match=message):
        masks.window(*bounds)


def test_a_shifted_window(target):
    target.check(*target.inputs(1, 9, 20), masks.window(0, 4, shift=1), reference.window(-1, 5)(9, 20))


@pytest.mark.parametrize(
    "mask",
    [
        masks.packed(torch.tensor([100, 300]).cumsum(0)),
        masks.packed([0, 400], [100, 400]),
        masks.packed([0, 400]) & masks.packed([100, 400]),
        masks.packed([100, 400]) & masks.padded([400]),
    ],
)
def test_offsets_on_the_host_must_start_at_zero(target, mask):
    with pytest.raises(ValueError, match=r"^cu_seqlens_.\[0\] is 100.*prepend.*slice"):
        target.attention(*target.inputs(None, 400, 400), mask)


def test_a_bound_that_only_the_running_graph_knows(cpu):
    def layer(q, left):
        return cpu.attention(q, q, q, masks.window(left, 5))

    graph, q = torch.compile(layer, fullgraph=True, backend="aot_eager"), cpu.randn(1, 20, 2, 8)
    assert torch.equal(graph(q, np.int32(3)), layer(q, 3))
    for left in (-1, -6):
        with pytest.raises(RuntimeError, match=r"assert|left is -1|no key"):
            graph(q, np.int32(left))
