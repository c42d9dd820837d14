"""Masks from functions and from FlexAttention's lists of blocks."""

import io
import operator
import pickle
import random
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, create_mask, noop_mask, or_masks

import reference
import spanattn
from spanattn import masks
from spanattn.masks._function import _tree
from spanattn.masks._terms import BAND, BITS, DOCUMENTS

recipes = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "flex_masks.py"))["recipes"]
NAMES = list(recipes(64, 2, "cpu"))
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def by_pytorch(function, q_len, k_len, batch=None, heads=None, device="cpu"):
    return create_mask(function, batch, heads, q_len, k_len, device).cpu()


def assert_cells(function, q_len, k_len, batch=None, heads=None, device="cpu"):
    mask = masks.from_function(function, q_len, k_len, batch, heads, device=device)
    expected = by_pytorch(function, q_len, k_len, batch, heads, device)
    assert torch.equal(mask.to_dense(q_len, k_len).expand_as(expected), expected)
    return mask


def kinds(mask):
    return {term.kind for term in mask._terms} & {BAND, DOCUMENTS, BITS}


def bytes_of(mask):
    return sum(tensor.nbytes for term in mask._terms for tensor in term.tensors if tensor is not None)


@pytest.mark.parametrize("name", NAMES)
def test_attention_under_the_masks_that_users_write(target, name):
    function, batch, heads = recipes(420, 2, target.device)[name]
    mask = masks.from_function(function, 420, 420, batch, heads)
    visible = by_pytorch(function, 420, 420, batch, heads, target.device)
    target.check(*target.inputs(2, 420, 420, key_heads=1), mask, visible)


@on_each_device
@pytest.mark.parametrize("name", NAMES)
def test_cells_across_regions_and_pieces(device, name, monkeypatch):
    monkeypatch.setattr(_tree, "_FEW_REGIONS", 0)
    monkeypatch.setattr(_tree, "_PIECE_ON_GPU", 1 << 20)
    function, batch, heads = recipes(4300, 2, device)[name]
    assert_cells(function, 4300, 4300, batch, heads, device)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_tiles_that_straddle_squares_and_regions(native, size):
    """Sequences start tiles anywhere, and the backward pass reads the transposed bits."""

    def function(b, h, i, j):
        return ((i - j).abs() < 150 + 100 * h) & ((i + 2 * j) % 5 != 0) | (j % 4096 < 3)

    offsets, tokens = [0, 3907, 3910, 4400], 4400
    mask = masks.from_function(function, tokens, tokens, heads=2) & masks.packed(offsets)
    tail = slice(3907, None)
    visible = (by_pytorch(function, tokens, tokens, heads=2) & reference.packed(offsets, offsets, tokens, tokens))[
        ..., tail, tail
    ]
    inputs, dout = native.inputs(1, tokens, tokens, size=size), native.randn(1, tokens, 2, size)
    results = native.run(*inputs, mask, dout=dout)
    expected = native.run(*(tensor[:, tail] for tensor in inputs), masks.dense(visible), dout=dout[:, tail])
    for result, plain in zip(results, expected, strict=True):
        torch.testing.assert_close(result[:, tail], plain, atol=2e-2 * (native.dtype != torch.float32) + 1e-5, rtol=0)


TABLE = torch.randint(-3, 4, (2, 700), generator=torch.Generator().manual_seed(0)).cumsum(1)
STARTS = torch.tensor([0, 130, 131, 500])
TIMES = (
    torch.linspace(0, 9, 700).index_fill(0, torch.tensor([77]), torch.nan).index_fill(0, torch.tensor([300]), torch.inf)
)
HASHES = (1 << 62) + torch.arange(700) // 200


def in_place(b, h, i, j):
    seen = i >= j
    same = seen
    seen &= i - j < 200
    return same


SPELLINGS = {
    "twice indexed": lambda b, h, i, j: TABLE[b][i] >= TABLE[b][j],
    "a plain index": lambda b, h, i, j: TABLE[1, i] == TABLE[0, j],
    "negative indices": lambda b, h, i, j: TABLE[-1, -1 - i] < TABLE[b, j],
    "counted starts": lambda b, h, i, j: (i >= STARTS).sum() == (j >= STARTS).sum(),
    "searched starts": lambda b, h, i, j: torch.bucketize(i, STARTS) == torch.searchsorted(STARTS, j),
    "stacked": lambda b, h, i, j: torch.stack([i >= j, j < 9]).any(),
    "unpacked": lambda b, h, i, j: torch.sub(*TABLE.T[i].unbind()) < j // 100,
    "vectors": lambda b, h, i, j: (TABLE.T[i] - TABLE.T[j]).abs().sum() < 9,
    "combined by PyTorch": and_masks(
        lambda b, h, i, j: i >= j, or_masks(lambda b, h, i, j: j < 9, lambda b, h, i, j: i - j < 150)
    ),
    "no mask": noop_mask,
    "nothing": lambda b, h, i, j: i < 0,
    "keys alone": lambda b, h, i, j: j < 300 + 100 * b,
    "queries alone": lambda b, h, i, j: i % 200 < 150,
    "where": lambda b, h, i, j: torch.where(h == 0, i >= j, torch.where(i > j, i - j, j - i) < 140),
    "a fraction": lambda b, h, i, j: (i - j).abs() / 3 <= 50.5,
    "a circle": lambda b, h, i, j: ((i - 350) ** 2 + (j - i) ** 2).sqrt() < 300,
    "NaN and infinity": lambda b, h, i, j: ~(TIMES[i] - TIMES[j] > 2),
    "huge ids": lambda b, h, i, j: HASHES[i] == HASHES[j],
    "overflow": lambda b, h, i, j: (i - j) * (1 << 56) > 0,
    "narrow integers": lambda b, h, i, j: (i - j).to(torch.int8) >= 0,
    "unsigned": lambda b, h, i, j: (i // 128).to(torch.uint8) - (j // 128).to(torch.uint8) < 2,
    "a cast to bool": lambda b, h, i, j: (i - j).bool(),
    "bitwise": lambda b, h, i, j: (i ^ j) < 256,
    "in place": in_place,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert_cells(SPELLINGS[name], 600, 700, 2, 2)


def test_indices_beside_slices():
    for function in (
        lambda b, h, i, j: TABLE[:, i][b] < TABLE[..., j][1],
        lambda b, h, i, j: TABLE[None, b, i][0] < TABLE[1:, j].sum(),
    ):
        cells = masks.from_function(function, 700, 700, 2).to_dense(700, 700)
        assert torch.equal(cells[:, 0], TABLE[:, :, None] < TABLE[1])


def random_function(draw):
    """A tree of the operators that have bounds, whose edges cross some squares and miss others."""

    def number(depth):
        if depth == 0:
            axis, form = (
                draw.choice([2, 3]),
                draw.choice([lambda x: x, lambda x: x // 150, lambda x: TABLE[0, x], lambda x: 350 - x]),
            )
            return lambda *cell: form(cell[axis])
        first, second, constant = number(depth - 1), number(depth - 1), draw.choice([-200, -3, 2, 7, 130, 2.5])
        if draw.random() < 0.6:
            join = draw.choice([operator.add, operator.sub, operator.mul, torch.minimum, torch.maximum])
            return lambda *cell: join(first(*cell), second(*cell))
        change = draw.choice([
            abs, operator.neg, lambda x: x**2, lambda x: constant - x, lambda x: x // constant, lambda x: x / constant,
            lambda x: x * constant, lambda x: x % constant, lambda x: x.clamp(max=constant), lambda x: x.short(),
        ])  # fmt: skip
        return lambda *cell: change(first(*cell) - second(*cell))

    def test():
        compare = draw.choice([operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne])
        first, second = number(draw.randint(0, 2)), number(draw.randint(0, 1))
        return lambda *cell: compare(first(*cell), second(*cell))

    first, second, join = test(), test(), draw.choice([operator.and_, operator.or_, operator.xor, operator.eq])
    return lambda b, h, i, j: join(first(b, h, i, j), ~second(b, h, i, j))


def test_random_functions():
    draw = random.Random(0)
    for _ in range(120):
        assert_cells(random_function(draw), draw.choice([1, 129, 512]), draw.choice([128, 520]))


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0), (1, 1)])
def test_few_tokens(target, lengths):
    mask = masks.from_function(lambda b, h, i, j: i >= j, *lengths)
    target.check(*target.inputs(1, *lengths), mask, reference.causal_top_left(*lengths))


def test_plainer_forms_are_found():
    every = recipes(1000, 2, "cpu")
    assert kinds(masks.from_function(every["sliding"].function, 1000, 1000)) == {BAND}
    assert kinds(masks.from_function(every["documents"].function, 1000, 1000)) == {BAND, DOCUMENTS}
    ids = torch.stack([torch.arange(1000) // 300, torch.arange(1000) // 70])
    windows = assert_cells(lambda b, h, i, j: (ids[b, i] == ids[b, j]) & ((i - j).abs() < 99), 1000, 1000, 2)
    assert kinds(windows) == {BAND, DOCUMENTS}


@pytest.mark.parametrize("name", ["sliding", "documents"])
@pytest.mark.parametrize("hole", [(555, 554), (999, 999)])
def test_one_hidden_cell_keeps_the_bits(name, hole):
    function = recipes(1000, 2, "cpu")[name].function
    mask = assert_cells(lambda b, h, i, j: function(b, h, i, j) & ((i != hole[0]) | (j != hole[1])), 1000, 1000)
    assert BITS in kinds(mask)


@pytest.mark.parametrize("name", ["documents", "prefix-lm", "dilated", "by-head"])
def test_memory_and_evaluations_follow_the_length(name, monkeypatch):
    evaluated, packed = [], _tree.packed
    monkeypatch.setattr(_tree, "packed", lambda cells: evaluated.append(len(cells)) or packed(cells))
    mask = masks.from_function(recipes(32768, 2, "cpu")[name].function, 32768, 32768, heads=2)
    assert bytes_of(mask) < 1 << 18
    assert sum(evaluated) <= 256 * (33 if name == "dilated" else 4)


@on_each_device
def test_a_million_tokens(device):
    tokens, doc = 1 << 20, torch.arange(1 << 20, device=device) // 100
    mask = masks.from_function(lambda b, h, i, j: (i >= j) & (doc[i] == doc[j]) & (j % 100 != 50), tokens, tokens)
    assert BITS in kinds(mask)
    assert bytes_of(mask) < 8 << 20
    q = torch.zeros(1, tokens, 1, 8, device=device, dtype=torch.bfloat16)
    place = torch.arange(tokens, device=device) % 100
    lse = spanattn.attention(q, q, q, mask, return_lse=True)[1]
    assert torch.equal(lse.flatten().exp().round().long(), place + (place < 50))


def test_documents_in_a_batch_of_one_run_as_sequences(target):
    doc = torch.repeat_interleave(torch.tensor([130, 1, 269]))
    mask = masks.from_function(lambda b, h, i, j: (i >= j) & (doc[i] == doc[j]), 400, 400)
    geometry = masks.packed([0, 130, 131, 400]) & masks.causal("top_left")
    (q, k, v), options = target.inputs(1, 400, 400), {"alibi_slopes": [[0.1, 0.2]], "backend": target.backend}
    assert spanattn.explain(q, k, v, mask, **options) == spanattn.explain(q, k, v, geometry, **options)
    for own in (mask, mask.to(target.device)):
        target.check(q, k, v, own, geometry.to_dense(400, 400))
        target.check(
            q, k, v, own | masks.window(0, 3), (geometry.to_dense(400, 400) | reference.window(0, 3)(400, 400))
        )
    torch.testing.assert_close(*(spanattn.attention(q, k, v, own, **options) for own in (mask, geometry)))
    pages = [tensor.view(4, 100, 2, 32) for tensor in (k, v)]
    paged = target.attention(q, *pages, mask, page_table=[[0, 1, 2, 3]])
    torch.testing.assert_close(paged, target.attention(q, k, v, geometry), atol=2e-2, rtol=0)


def test_the_mask_is_frozen_and_can_be_stored():
    limit = torch.tensor(100)
    mask = masks.from_function(lambda b, h, i, j: (j < limit) | (i == j), 300, 300)
    expected = mask.to_dense(300, 300)
    limit.zero_()
    assert mask.frozen() is mask
    torch.save(mask, file := io.BytesIO())
    for copy in (mask, pickle.loads(pickle.dumps(mask)), torch.load(io.BytesIO(file.getvalue()))):
        assert torch.equal(copy.to_dense(300, 300), expected)


def test_it_combines_and_runs_in_chunks(target):
    first, second = (recipes(400, 2, target.device)[name].function for name in ("neighbors-2d", "documents"))
    mask = (masks.from_function(first, 400, 400) | masks.from_function(second, 400, 400)) & masks.padded([400, 333])
    visible = (
        by_pytorch(first, 400, 400, device=target.device) | by_pytorch(second, 400, 400, device=target.device)
    ) & reference.padded([400, 333], [400, 333], 400, 400)
    q, k, v = target.inputs(2, 400, 400)
    whole = target.check(q, k, v, mask, visible).out
    chunked = spanattn.chunked_attention(q, k.split([77, 323], 1), v.split([77, 323], 1), mask, backend=target.backend)
    torch.testing.assert_close(chunked, whole, atol=2e-2 * (target.dtype != torch.float32) + 1e-5, rtol=0)


def test_compiled_code_takes_it():
    mask, q = masks.from_function(recipes(200, 2, "cpu")["dilated"].function, 200, 200), torch.randn(1, 200, 2, 16)
    compiled = torch.compile(spanattn.attention, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(q, q, q, mask), spanattn.attention(q, q, q, mask))


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_modes_change_nothing(mode):
    with mode():
        mask = masks.from_function(SPELLINGS["vectors"], 300, 300)
    assert torch.equal(mask.to_dense(300, 300), by_pytorch(SPELLINGS["vectors"], 300, 300))


def branches(b, h, i, j):
    return i >= j and j > 3


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (branches, ValueError, r"branches \(.*test_mask_functions.py:\d+\) cannot be evaluated: .* use &"),
        (lambda b, h, i, j: torch.tensor(i.tolist() > 3), ValueError, "needs a tensor's value"),
        (lambda b, h, i, j: [True, False][i], ValueError, "needs a tensor's value"),
        (lambda b, h, i, j: torch.tensor([i, j]).sum() > 3, ValueError, "needs a tensor's value"),
        (lambda b, h, i, j: torch.LongTensor([i])[0] > 3, ValueError, "needs a tensor's value"),
        (lambda b, h, i, j: TABLE[0, [i, j]].sum() > 3, ValueError, "needs a tensor's value"),
        (lambda b, h, i, j: TABLE[0, :i].sum() > 3, ValueError, "needs a tensor's value"),
        (lambda b, h, i, j: i - j, TypeError, "<lambda> .* returns torch.int64"),
        (lambda b, h, i, j: None, TypeError, "returns NoneType"),
        (lambda b, h, i, j: i > STARTS, TypeError, r"shape \[4\]"),
        (lambda score, b, h, i, j: score, ValueError, "cannot be evaluated: .*missing 1"),
        (lambda b, h, i, j: torch.rand(()) < 0.5, ValueError, "random"),
        (lambda b, h, i, j: STARTS[i >= STARTS].sum() > j, ValueError, "may differ between cells"),
        (None, TypeError, "must be a function"),
    ],
)
def test_a_bad_function_is_named(function, error, words):
    with pytest.raises(error, match=words):
        masks.from_function(function, 200, 200)


@on_each_device
def test_a_short_table_is_named(device):
    doc = torch.zeros(199, device=device)
    with pytest.raises(ValueError, match=r"<lambda> .* reads entry 199 of an axis of 199"):
        masks.from_function(lambda b, h, i, j: doc[i] == doc[j], 200, 200)


def test_other_calls_are_refused():
    q, causal = torch.randn(2, 8, 2, 16), masks.from_function(lambda b, h, i, j: i >= j, 8, 8)
    for mask, arguments, words in (
        (causal, (q[:, :7], q, q), "made from a function for 8 queries and 8 keys"),
        (masks.from_function(lambda b, h, i, j: j <= b, 8, 8), (q, q, q), "reads its argument b.* batch=2"),
        (masks.from_function(lambda b, h, i, j: j <= h, 8, 8), (q, q, q), "reads its argument h.* heads=2"),
        (masks.from_function(lambda b, h, i, j: j <= b, 8, 8, batch=3), (q, q, q), r"shape \[3, 1, 1, 1\]"),
    ):
        with pytest.raises(ValueError, match=words):
            spanattn.attention(*arguments, mask)
    with pytest.raises(ValueError, match="one tensor of offsets"):
        causal & masks.packed([0, 3, 8], [0, 4, 8])
    with pytest.raises(ValueError, match="q_len is -1"):
        masks.from_function(noop_mask, -1, 8)
    with pytest.raises(ValueError, match=r"more than 2\^50 cells"):
        masks.from_function(noop_mask, 1 << 30, 1 << 30)


@on_each_device
@pytest.mark.parametrize("block_size", [128, 32, (256, 96)])
@pytest.mark.parametrize("name", ["documents", "by-head", "by-row"])
def test_block_masks(device, name, block_size):
    function, batch, heads = recipes(600, 2, device)[name]
    mask = masks.from_block_mask(create_block_mask(function, batch, heads, 600, 600, device, block_size))
    assert torch.equal(mask.to_dense(600, 600), by_pytorch(function, 600, 600, batch, heads, device))


@pytest.mark.parametrize("side", [128, 48])
def test_the_lists_win_over_the_function(side):
    """An unlisted block is hidden and a full one is shown, whatever the function says."""
    counts, partial, full = (
        torch.tensor([[values]], dtype=torch.int32)
        for values in ([1, 1], [[0, 2, 1], [2, 0, 1]], [[2, 0, 1], [0, 1, 2]])
    )
    shape, stripes = (2 * side, 3 * side - 5), lambda b, h, i, j: j % 2 == 0
    lists = BlockMask.from_kv_blocks(counts, partial, counts, full, side, stripes, shape)
    is_partial, is_full = (
        reference.blocks(torch.tensor(kept).bool(), side, side, *shape)
        for kept in ([[1, 0, 0], [0, 0, 1]], [[0, 0, 1], [1, 0, 0]])
    )
    assert torch.equal(
        masks.from_block_mask(lists).to_dense(*shape), is_full | (is_partial & by_pytorch(stripes, *shape))
    )
    alone = BlockMask.from_kv_blocks(counts, partial, BLOCK_SIZE=side, seq_lengths=shape)
    assert torch.equal(masks.from_block_mask(alone).to_dense(*shape)[0, 0], is_partial)


def test_bad_block_masks():
    with pytest.raises(TypeError, match="must be FlexAttention's BlockMask"):
        masks.from_block_mask(masks.causal())
    with pytest.raises(ValueError, match="sliced BlockMask"):
        masks.from_block_mask(create_block_mask(noop_mask, 2, 1, 256, 256, "cpu")[0])
