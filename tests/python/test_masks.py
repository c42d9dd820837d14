"""Each mask, and their algebra: the cells that `to_dense` shows, and the results that attention gives."""

import math
import operator
import pickle
from functools import reduce
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import spanattn
from spanattn import masks
from spanattn.masks import _lenient

pytestmark = pytest.mark.each_cpu_level

BANDS = {
    "causal": (masks.causal(), reference.causal),
    "top_left": (masks.causal("top_left"), reference.causal_top_left),
    "window": (masks.window(70, 20), reference.window(70, 20)),
    "diagonal": (masks.window(0, 0), reference.window(0, 0)),
    "open_right": (masks.window(5, None), reference.window(5, None)),
    "offset_left": (masks.window(150, -10), reference.window(150, -10)),
    "offset_right": (masks.window(-10, 150), reference.window(-10, 150)),
    "nothing": (masks.window(None, -3) & masks.window(-3, None), reference.window(-3, -3)),
    "everything": (masks.window(2**70, None), reference.everything),
}
RAGGED = [(130, 130), (0, 5), (1, 300), (257, 81), (3, 0), (0, 0), (128, 160), (17, 1), (300, 415)]


def assert_shows(mask, visible):
    shown, visible = torch.broadcast_tensors(mask.to_dense(*visible.shape[-2:]).cpu(), visible)
    assert torch.equal(shown, visible)


def offsets(lengths, first=0):
    return list(accumulate(lengths, initial=first))


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize(("q_len", "k_len"), [(600, 600), (130, 420), (420, 130)])
def test_bands(target, band, q_len, k_len):
    mask, rule = BANDS[band]
    assert_shows(mask, rule(q_len, k_len))
    target.check(*target.inputs(1, q_len, k_len), mask, rule(q_len, k_len))


@pytest.mark.parametrize("band", ["everything", "causal", "top_left", "window"])
@pytest.mark.parametrize("size", [32, 256])
def test_packed(target, band, size):
    cu_q, cu_k = offsets([q for q, _ in RAGGED], 3), offsets([k for _, k in RAGGED], 9)
    layout = (cu_q, cu_k, cu_q[-1] + 140, cu_k[-1] + 7)
    mask = _lenient.packed(target.tensor(cu_q), target.tensor(cu_k)) & BANDS[band][0]
    visible = reference.packed(*layout, BANDS[band][1])
    assert_shows(mask, visible)
    q, k, v = target.inputs(None, *layout[2:], heads=2, key_heads=1, size=size)
    target.check(q, k, v, mask, visible, inside=reference.packed(*layout))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_packed_self_attention_of_many_sequences(target, dtype):
    cu = offsets(torch.randint(0, 12, (90,)).tolist())
    layout = (cu, cu, cu[-1] + 5, cu[-1] + 5)
    mask, visible = masks.packed(target.tensor(cu)) & masks.causal(), reference.packed(*layout, reference.causal)
    q, k, v = target.inputs(1, *layout[2:], heads=6, key_heads=2, size=16, dtype=dtype)
    target.check(q, k, v, mask, visible, inside=reference.packed(*layout))


@pytest.mark.parametrize("band", ["everything", "causal", "top_left", "window"])
@pytest.mark.parametrize("sides", ["q", "k", "qk"])
def test_padded(target, band, sides):
    q_lens = [q if "q" in sides else 300 for q, _ in RAGGED]
    k_lens = [k if "k" in sides else 420 for _, k in RAGGED]
    lengths = {f"{side}_lens": target.tensor(q_lens if side == "q" else k_lens) for side in sides}
    mask, visible = masks.padded(**lengths) & BANDS[band][0], reference.padded(q_lens, k_lens, 300, 420, BANDS[band][1])
    assert_shows(mask, visible)
    q, k, v = target.inputs(len(RAGGED), 300, 420, size=16)
    target.check(q, k, v, mask, visible, inside=reference.padded(q_lens, k_lens, 300, 420))


@pytest.mark.parametrize(
    ("kind", "picture"),
    [
        (0, ["....", ".###", ".###"]),
        (1, ["....", ".##.", ".###"]),
        (2, ["....", ".###", "..##"]),
        (3, ["....", ".##.", "..##"]),
    ],
)
def test_span_kinds(kind, picture):
    shown = masks.spans([[1, 3]], [[1, 4]], [kind]).to_dense(3, 4)[0, 0].tolist()
    assert ["".join(".#"[cell] for cell in row) for row in shown] == picture


def test_overlapping_spans_count_once(target):
    q_ranges = [[200, 500], [0, 300], [0, 300], [37, 41], [129, 480], [90, 90], [300, 490], [5, 260]]
    k_ranges = [[100, 333], [0, 256], [0, 256], [1, 600], [250, 597], [0, 600], [500, 530], [400, 470]]
    kinds = [1, 0, 0, 2, 3, 0, 3, 2]
    mask = masks.spans(*(target.tensor(values) for values in (q_ranges, k_ranges, kinds)))
    target.check(*target.inputs(2, 520, 600), mask, reference.spans(q_ranges, k_ranges, kinds, 520, 600))


def test_a_thousand_small_spans(target):
    q_ranges, k_ranges = (torch.randint(0, 880, (1000, 1)) + torch.tensor([0, 20]) for _ in range(2))
    visible = reference.spans(q_ranges.tolist(), k_ranges.tolist(), None, 900, 900)
    target.check(*target.inputs(1, 900, 900), masks.spans(target.tensor(q_ranges), target.tensor(k_ranges)), visible)


def test_no_spans_hide_everything(target):
    target.check(*target.inputs(1, 9, 9), masks.spans([], []), torch.zeros(9, 9, dtype=torch.bool))


@pytest.mark.parametrize("leading", [(), (4,), (2, 4), (2, 1), (1, 4)], ids=str)
@pytest.mark.parametrize("block", [(128, 128), (64, 128), (128, 64), (50, 7)], ids=str)
def test_blocks(target, leading, block):
    keep = torch.rand(*leading, math.ceil(390 / block[0]), math.ceil(530 / block[1])) < 0.4
    mask, visible = masks.blocks(target.tensor(keep), block), reference.blocks(keep, *block, 390, 530)
    assert_shows(mask, visible)
    target.check(*target.inputs(2, 390, 530, heads=4, key_heads=2, size=16), mask, visible)


def test_per_head_blocks_in_several_hundred_work_items(target):
    keep = torch.rand(2, 16, 8, 8) < 0.3
    visible = reference.blocks(keep, 128, 128, 900, 1000) & reference.causal(900, 1000)
    q, k, v = target.inputs(2, 900, 1000, heads=16, key_heads=4, size=8)
    target.check(q, k, v, masks.blocks(target.tensor(keep)) & masks.causal(), visible)


@pytest.mark.parametrize(
    "shape", [(), (170,), (150, 1), (150, 170), (3, 150, 170), (2, 1, 1, 170), (2, 3, 150, 170)], ids=str
)
def test_dense(target, shape):
    q, k, v = target.inputs(2, 150, 170, heads=3)
    keep, added = torch.rand(shape) < 0.7, torch.randn(shape)
    target.check(q, k, v, masks.dense(target.tensor(keep)), keep)
    for hidden in (-math.inf, torch.finfo(torch.float32).min):
        mask = masks.dense(target.tensor(added.masked_fill(~keep, hidden)))
        assert_shows(mask, keep & reference.everything(150, 170))
        target.check(q, k, v, mask, keep, plain_options={"bias": added})


def test_additive_masks_add_up(target):
    first, second, keep = target.randn(2, 40, 50), target.randn(50, dtype=torch.float16), torch.rand(40, 50) < 0.5
    mask = masks.dense(first) & masks.dense(keep) & masks.causal() & masks.dense(second)
    visible = keep & reference.causal(40, 50)
    target.check(*target.inputs(1, 40, 50), mask, visible, plain_options={"bias": first.double() + second})


@pytest.mark.parametrize(
    ("tokens", "coefficient", "kept"),
    [(32760, None, 24211), (75600, None, 129926), (32760, [1.0, 0.5, 0.056], 19151), (75600, [1.0, 0.5, 0.056], 78002)],
)
def test_neighborhood_keeps_the_published_number_of_blocks(tokens, coefficient, kept):
    # The operator behind masks.neighborhood: to_dense would take gigabytes.
    keep = torch.ops.spanattn.neighborhood(tokens, 21, coefficient, 1.0)
    assert keep.sum() == kept
    if coefficient is None:
        assert torch.equal(keep, reference.original_neighborhood(tokens, 21))
    else:
        assert torch.equal(keep, reference.current_neighborhood(tokens, 21, coefficient))


@pytest.mark.parametrize(("tokens", "frames"), [(2100, 21), (3000, 4), (4000, 3), (2689, 1), (3333, 7)])
def test_neighborhood_follows_its_formulas(tokens, frames):
    def cells(keep):
        return reference.blocks(keep, 128, 128, tokens, tokens)

    assert_shows(masks.neighborhood(tokens, frames), cells(reference.original_neighborhood(tokens, frames)))
    coefficient = [0.4, 0.3, 0.056][:frames]
    current = masks.neighborhood(tokens, frames, coefficient=coefficient, min_width=0.5)
    assert_shows(current, cells(reference.current_neighborhood(tokens, frames, coefficient, 0.5)))


def test_attention_under_the_neighborhood(target):
    visible = reference.blocks(reference.original_neighborhood(2500, 4), 128, 128, 2500, 2500)
    assert not visible.all()
    target.check(*target.inputs(None, 2500, 2500, heads=1), masks.neighborhood(2500, 4), visible)


def common_sequences(first, second, q_len, k_len, rule):
    cells = torch.zeros(1, 1, q_len, k_len, dtype=torch.bool)
    for q_a, k_a in zip(pairwise(first[0]), pairwise(first[1]), strict=True):
        for q_b, k_b in zip(pairwise(second[0]), pairwise(second[1]), strict=True):
            cu_q, cu_k = ([max(a[0], b[0]), min(a[1], b[1])] for a, b in ((q_a, q_b), (k_a, k_b)))
            if cu_q[0] < cu_q[1] and cu_k[0] < cu_k[1]:
                cells |= reference.packed(cu_q, cu_k, q_len, k_len, rule)
    return cells


@pytest.mark.parametrize("start", [0, 20])
def test_two_packings_leave_their_common_sequences(target, start):
    first, second = ([0, 100, 100, 330, 400], [0, 150, 160, 300, 450]), ([start, start, 200, 380], [0, 7, 250, 420])
    mask = masks.packed(*map(target.tensor, first)) & masks.causal() & (_lenient if start else masks).packed(*second)
    visible, inside = (common_sequences(first, second, 400, 450, r) for r in (reference.causal, reference.everything))
    target.check(*target.inputs(None, 400, 450), mask, visible, inside=inside)


def test_twenty_packings_cost_what_their_offsets_do(target):
    packings = [[0, *sorted(torch.randint(0, 400, (3,)).tolist()), 400] for _ in range(20)]
    mask = reduce(operator.and_, (masks.packed(target.tensor(cu)) for cu in packings)) & masks.causal()
    cuts = sorted(cut for cu in packings for cut in cu)
    q, k, v = target.inputs(None, 400, 400)
    one = masks.packed(sorted(cuts * 2))
    assert spanattn.explain(q, k, v, mask).plan_bytes <= 1.1 * spanattn.explain(q, k, v, one).plan_bytes
    target.check(q, k, v, mask, reference.packed(cuts, cuts, 400, 400, reference.causal))


def test_padding_shortens_packed_sequences(target):
    mask = masks.packed(target.tensor([0, 100, 250, 400])) & masks.padded([200], [300]) & masks.causal()
    layout = ([0, 100, 200, 200], [0, 100, 250, 300], 400, 400)
    visible = reference.packed(*layout, reference.causal)
    target.check(*target.inputs(1, 400, 400), mask, visible, inside=reference.packed(*layout))


def test_two_paddings_leave_the_shorter(target):
    mask = masks.padded([100, 30], [7, 140]) & masks.padded(k_lens=target.tensor([90, 135])) & masks.causal()
    layout = ([100, 30], [7, 135], 100, 140)
    visible = reference.padded(*layout, reference.causal)
    target.check(*target.inputs(2, 100, 140), mask, visible, inside=reference.padded(*layout))


@pytest.mark.parametrize(
    ("mask", "shape"),
    [
        (masks.causal(), (1, 1)),
        (masks.packed([0, 2, 4]), (1, 1)),
        (masks.padded(q_lens=[1, 2, 3]), (3, 1)),
        (masks.blocks(torch.ones(5, 1, 1, dtype=torch.bool)), (1, 5)),
        (masks.padded(k_lens=[1, 2, 3]) & masks.dense(torch.zeros(5, 1, 1)), (3, 5)),
    ],
)
def test_to_dense_has_only_the_axes_that_it_needs(mask, shape):
    shown = mask.to_dense(4, 6)
    assert (shown.shape, shown.dtype) == ((*shape, 4, 6), torch.bool)
    assert shown.is_contiguous()


def test_a_used_mask_can_be_pickled(target):
    mask = masks.packed(target.tensor([0, 3, 9])) & masks.causal()
    q, k, v = target.inputs(None, 9, 9)
    out = target.attention(q, k, v, mask)
    assert torch.equal(target.attention(q, k, v, pickle.loads(pickle.dumps(mask))), out)


@st.composite
def any_mask(draw, longest, device="cpu"):
    """A mask over two heads, its plain cells and those of its sequences alone."""
    q_len, k_len = draw(st.integers(1, longest)), draw(st.integers(1, longest))

    def points(count, length):
        return draw(st.lists(st.integers(0, length), min_size=count, max_size=count))

    def packing():
        count = draw(st.integers(2, 5))
        return sorted(points(count, q_len)), sorted(points(count, k_len))

    def tensors(*lists):
        return [None if values is None else torch.tensor(values, device=device) for values in lists]

    layout_kind, count = draw(st.sampled_from(["none", "packed", "padded", "twice"])), 2
    cuts = [packing(), packing()] if layout_kind != "padded" else [(points(count, q_len), points(count, k_len))]

    def in_sequences(rule):
        if layout_kind == "none":
            return rule(q_len, k_len)[None, None]
        if layout_kind == "twice":
            return common_sequences(*cuts, q_len, k_len, rule)
        return getattr(reference, layout_kind)(*cuts[0], q_len, k_len, rule)

    def expression(depth):
        kind = draw(st.sampled_from(["and", "or"] * depth + ["window", "top_left", "spans", "blocks"]))
        if kind in ("and", "or"):
            join = operator.and_ if kind == "and" else operator.or_
            return tuple(map(join, expression(depth - 1), expression(depth - 1)))
        if kind == "window":
            bounds = [draw(st.none() | st.integers(0, longest // 2)) for _ in range(2)]
            shift = draw(st.integers(-longest // 4, longest // 4))
            shifted = [None if bound is None else bound + by for bound, by in zip(bounds, (-shift, shift), strict=True)]
            return masks.window(*bounds, shift=shift), in_sequences(reference.window(*shifted))
        if kind == "top_left":
            return masks.causal("top_left"), in_sequences(reference.causal_top_left)
        if kind == "spans":
            count = draw(st.integers(1, 5))
            ranges = [[sorted(points(2, length)) for _ in range(count)] for length in (q_len, k_len)]
            kinds = points(count, 3) if draw(st.booleans()) else None
            return masks.spans(*tensors(*ranges, kinds)), reference.spans(*ranges, kinds, q_len, k_len)
        block = [draw(st.sampled_from([1, 3, 16, 64, 128])) for _ in range(2)]
        shape = (draw(st.integers(1, 2)), math.ceil(q_len / block[0]), math.ceil(k_len / block[1]))
        keep = torch.rand(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99)))) < 0.6
        return masks.blocks(keep.to(device), tuple(block)), reference.blocks(keep, *block, q_len, k_len)

    mask, visible = expression(depth=3)
    for layout in cuts[: {"none": 0, "twice": 2}.get(layout_kind, 1)]:
        packed = _lenient.packed if layout[0][0] or layout[1][0] else masks.packed
        mask &= (masks.padded if layout_kind == "padded" else packed)(*tensors(*layout))
    inside = in_sequences(reference.everything)
    return mask, visible & inside, inside


@given(any_mask(longest=24))
@settings(max_examples=400)
def test_any_expression_shows_the_cells_of_its_formulas(case):
    assert_shows(*case[:2])


@given(data=st.data())
@settings(max_examples=60)
def test_attention_under_any_expression(target, data):
    mask, visible, inside = data.draw(any_mask(longest=700, device=target.device))
    torch.manual_seed(0)
    q, k, v = target.inputs(len(inside), *inside.shape[2:], heads=2, key_heads=1, size=16)
    target.check(q, k, v, mask, visible, inside=inside)
