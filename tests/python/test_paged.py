"""Attention to paged caches, against float64. Unused slots hold NaN, and unused entries of a table garbage."""

import math

import pytest
import torch

import reference
import spanattn
from checks import Expected, Results, assert_identical
from paged_cache import Cache, cumulative
from spanattn import masks

BANDS = {
    "full": (None, reference.everything),
    "causal": (masks.causal(), reference.causal),
    "top_left": (masks.causal("top_left"), reference.causal_top_left),
    "window": (masks.window(70, 1), reference.window(70, 1)),
}


def within(layout, band):
    return layout if BANDS[band][0] is None else layout & BANDS[band][0]


def check_batch(cache, queries, heads, band="causal", q_lens=None, plain_options=None, **options):
    target = cache.target
    q = target.randn(len(cache.lengths), queries, heads, cache.k.shape[3], dtype=cache.k.dtype)
    mask = within(masks.padded(q_lens and target.tensor(q_lens), target.tensor(cache.lengths)), band)
    visible = cache.visible(queries, BANDS[band][1], q_lens)
    expected = Expected(q, cache.keys, cache.values, visible, **(options if plain_options is None else plain_options))
    expected.assert_matches(target.run(q, cache.k, cache.v, mask, **cache.arguments, **options))


def check_packed(cache, q_lens, heads, band="causal", plain_options=None, **options):
    """Three queries follow the last sequence."""
    target, cu_q, (cu_k, keys, values) = cache.target, cumulative(q_lens), cache.packed()
    q = target.randn(cu_q[-1] + 3, heads, cache.k.shape[3], dtype=cache.k.dtype)
    mask = within(masks.packed(target.tensor(cu_q), target.tensor(cu_k)), band)
    visible = reference.packed(cu_q, cu_k, len(q), len(keys), BANDS[band][1])
    expected = Expected(q, keys, values, visible, **(options if plain_options is None else plain_options))
    expected.assert_matches(target.run(q, cache.k, cache.v, mask, **cache.arguments, **options))


@pytest.mark.parametrize("page_size", [1, 3, 16, 48, 256, None])
@pytest.mark.parametrize("queries", [1, 5, 150])
def test_page_sizes(target, page_size, queries):
    lengths = [300, 0, 1, 129, 48]
    if page_size is not None:
        check_batch(Cache(target, lengths, page_size), queries, 4)
    check_batch(Cache(target, lengths, page_size, first=[37, 5, 255, 0, 16]), queries, 4)


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("band", BANDS)
def test_packed_decoding_and_prefill(target, band):
    q_lens, lengths = [1, 260, 0, 3, 1, 33, 2], [500, 333, 20, 2, 0, 33, 130]
    check_packed(Cache(target, lengths, 16), q_lens, 4, band)
    check_packed(Cache(target, lengths, 3, first=[1, 0, 9, 130, 4, 64, 17]), q_lens, 2, band)


@pytest.mark.parametrize("page_size", [16, None])
def test_packed_decoding(target, page_size):
    cache = Cache(target, [700, 1, 64, 0, 257], page_size, first=[3, 0, 64, 1, 0])
    check_packed(cache, [1, 1, 4, 1, 2], 8)


@pytest.mark.parametrize("queries", [2, 8, 17, 32, 33])
@pytest.mark.parametrize("band", BANDS)
def test_a_few_queries(target, queries, band):
    check_batch(Cache(target, [200, 7, 385], 16), queries, 6, band, q_lens=[queries, queries, 1])


@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (4, 2), (7, 1), (16, 2), (17, 1), (32, 1), (72, 1)])
@pytest.mark.parametrize("queries", [1, 3])
def test_groups(target, heads, key_heads, queries):
    check_batch(Cache(target, [270, 65], 16, key_heads), queries, heads)


@pytest.mark.parametrize("sizes", [(1, 1), (20, 36), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_head_sizes(target, sizes, dtype):
    cache = Cache(target, [290, 77], 16, 1, *sizes, dtype=dtype)
    check_batch(cache, 2, 4)
    check_batch(cache, 140, 1)


@pytest.mark.parametrize(("queries", "band"), [(1, "full"), (4, "causal"), (4, "window"), (40, "causal")])
def test_long_caches(target, queries, band):
    check_batch(Cache(target, [9000, 100, 2049], 16, 1, 64, first=[11, 0, 4000]), queries, 4, band)


def test_float64(portable):
    check_batch(Cache(portable, [50, 9], 4, dtype=torch.float64), 3, 4)


@pytest.mark.parametrize("queries", [1, 3, 140])
@pytest.mark.parametrize("option", ["softcap", "alibi", "sinks", "bias", "scale"])
def test_options(target, queries, option):
    cache = Cache(target, [2100 if queries < 9 else 200, 0, 150], 16, first=[0, 2, 21])
    slopes = torch.rand(3, 4, device=target.device) / 8
    distance = target.tensor(cache.visible(queries, lambda *lengths: reference.offset(*lengths).abs()))
    options = {
        "softcap": {"softcap": 1.5},
        "alibi": {"alibi_slopes": slopes},
        "sinks": {"sinks": target.randn(4, dtype=torch.float32) + 3},
        "bias": {"bias": target.randn(3, 4, queries, cache.capacity)},
        "scale": {"scale": -0.4, "out_dtype": torch.float32},
    }[option]
    plain = {"alibi": {"bias": -slopes.double()[..., None, None] * distance}, "scale": {"scale": -0.4}}.get(option)
    check_batch(cache, queries, 4, plain_options=plain, **options)


def test_alibi_in_packed_sequences(target):
    cache, q_lens, slopes = Cache(target, [90, 300], 16), [5, 1], torch.rand(2, 4, device=target.device) / 8
    distance = reference.packed([0, 5, 6], [0, 90, 390], 9, 390, lambda *lengths: reference.offset(*lengths).abs())
    bias = -slopes.double()[[0] * 5 + [1] * 4].T[..., None] * target.tensor(distance)
    check_packed(cache, q_lens, 4, alibi_slopes=slopes, plain_options={"bias": bias})


@pytest.mark.parametrize("kind", ["spans", "blocks", "dense"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["batch", "packed"])
def test_patterns_index_the_keys_and_not_their_slots(target, kind, is_packed):
    cache = Cache(target, [300, 140], 16, first=[5, 30])
    if is_packed:
        (cu_k, keys, values), q, axis = cache.packed(), target.randn(9, 4, 32), 2 * cache.capacity
        layout, inside = masks.packed([0, 4, 9], cu_k), reference.packed([0, 4, 9], cu_k, 9, len(keys))
    else:
        keys, values, q, axis = cache.keys, cache.values, target.randn(2, 9, 4, 32), cache.capacity
        layout, inside = masks.padded(k_lens=cache.lengths), cache.visible(9)
    keep, cells = torch.rand(3, math.ceil(axis / 20)) < 0.5, torch.rand(9, axis) < 0.5
    ranges = [[0, 5], [3, 9]], [[10, 150], [120, 330]]
    pattern, shown = {
        "spans": (masks.spans(*ranges), reference.spans(*ranges, None, 9, axis)),
        "blocks": (masks.blocks(keep, (3, 20)), reference.blocks(keep, 3, 20, 9, axis)),
        "dense": (masks.dense(cells), cells),
    }[kind]
    expected = Expected(q, keys, values, inside & shown[:, : inside.shape[3]])
    expected.assert_matches(target.run(q, cache.k, cache.v, layout & pattern, **cache.arguments))


def test_dropout_drops_the_cells_that_it_does_without_pages(target):
    cache, q = Cache(target, [150, 40], 16, first=[7, 0]), target.randn(2, 20, 4, 32)
    mask, outs = masks.padded(k_lens=cache.lengths), []
    for k, v, pages in ((cache.k, cache.v, cache.arguments), (cache.keys, cache.values, {})):
        torch.manual_seed(1)
        outs.append(target.attention(q, k, v, mask, dropout_p=0.5, **pages))
    torch.testing.assert_close(*outs)


def test_without_a_mask_every_slot_is_a_key_and_pages_may_be_shared(target):
    (q, _, _), (_, k, v) = target.inputs(2, 3, 0, 4), target.inputs(5, 0, 48, 2)
    table = target.tensor([[4, 0, 2], [4, 4, 1]])
    expected = Expected(q, k[table].flatten(1, 2), v[table].flatten(1, 2))
    expected.assert_matches(target.run(q, k, v, page_table=table))


@pytest.mark.parametrize("queries", [1, 70])
def test_strided_caches(target, queries):
    cache = Cache(target, [200, 31], 16)
    by_head = torch.stack([cache.k, cache.v], 1).transpose(2, 3).contiguous().transpose(2, 3)
    cache.k, cache.v = by_head.unbind(1)
    check_batch(cache, queries, 4)
    cache.k, cache.v = (torch.stack([t, t], 4)[..., 1] for t in (cache.k, cache.v))
    check_batch(cache, queries, 4)


def test_tables_in_any_form(target):
    cache, q = Cache(target, [100, 31, 64], 16, first=[3, 0, 20]), target.randn(3, 2, 4, 32)
    mask = masks.padded(k_lens=cache.lengths)
    expected = target.run(q, cache.k, cache.v, mask, **cache.arguments)
    forms = (
        lambda t: t.tolist(),
        lambda t: t.cpu(),
        lambda t: t.cpu().numpy(),
        lambda t: t.long(),
        lambda t: t.short(),
        lambda t: torch.stack([t, t + 1], -1)[..., 0],
        lambda t: t.long().t().contiguous().t(),
    )
    for form in forms:
        arguments = {name: form(tensor) for name, tensor in cache.arguments.items()}
        assert_identical(target.run(q, cache.k, cache.v, mask, **arguments), expected)


@pytest.mark.parametrize(
    ("batch", "queries", "pages", "page_size", "columns"),
    [(0, 1, 4, 16, 2), (2, 0, 4, 16, 2), (2, 1, 0, 16, 2), (2, 1, 4, 0, 2), (2, 1, 4, 16, 0)],
)
def test_sizes_of_zero(target, batch, queries, pages, page_size, columns):
    q, k = target.randn(batch, queries, 4, 32), target.randn(pages, page_size, 2, 32)
    out, lse, *_ = target.run(q, k, k, page_table=q.new_zeros(batch, columns, dtype=torch.int32))
    assert torch.equal(out, torch.zeros_like(q))
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("queries", [1, 4])
def test_a_deterministic_sequence_does_not_depend_on_its_batch(target, queries):
    cache, q = Cache(target, [5000, 90, 2600, 7000], 16, 1), target.randn(4, queries, 4, 32)

    def run(rows):
        mask = masks.padded(k_lens=[cache.lengths[row] for row in rows]) & masks.causal()
        table = cache.table[rows, : max(cache.lengths[row] for row in rows) // 16 + 1]
        return target.run(q[rows], cache.k, cache.v, mask, page_table=table, deterministic=True)[:2]

    together = run([0, 1, 2, 3])
    for rows in ([0], [2, 1]):
        assert_identical(run(rows), [result[rows] for result in together])


def test_a_mask_is_reused_while_the_table_changes(target):
    cache, q = Cache(target, [40, 40], 16), target.randn(1, 1, 4, 32).expand(2, -1, -1, -1)
    mask = masks.padded(k_lens=target.tensor(cache.lengths))
    before = target.attention(q, cache.k, cache.v, mask, page_table=cache.table)
    cache.table.copy_(cache.table.flip(0))
    assert torch.equal(target.attention(q, cache.k, cache.v, mask, page_table=cache.table), before.flip(0))


@pytest.mark.parametrize("as_lists", [False, True], ids=["tensors", "lists"])
def test_compiles_to_one_graph(target, as_lists):
    def step(q, k, v, lengths, pages):
        return target.attention(q, k, v, masks.padded(k_lens=lengths) & masks.causal(), return_lse=True, **pages)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=not as_lists)
    for lengths in ([40, 9], [70, 3, 20])[: 1 if as_lists else 2]:
        cache, q = Cache(target, lengths, 16, first=[2] * len(lengths)), target.randn(len(lengths), 2, 4, 32)
        pages = {name: tensor.tolist() if as_lists else tensor for name, tensor in cache.arguments.items()}
        inputs = (q, cache.k, cache.v, target.tensor(lengths), pages)
        assert_identical(compiled(*inputs), step(*inputs))


def test_explain_counts_the_keys_in_use(target):
    cache, q = Cache(target, [1000, 10], 16), target.randn(2, 1, 2, 32)
    mask = masks.padded(k_lens=cache.lengths)
    plan = spanattn.explain(q, cache.k, cache.v, mask, backend=target.backend, **cache.arguments)
    assert (plan.backend, plan.backward_backend) == (target.backend, "none")
    assert plan.full_tiles + plan.partial_tiles == 2 * sum(math.ceil(n / plan.tile_shape[1]) for n in cache.lengths)


def test_portable_gathers_only_the_keys_in_use():
    q, k = torch.randn(2, 1, 1, 8), torch.randn(4, 256, 1, 8)
    table = torch.zeros(1, 1, dtype=torch.int32).expand(2, 4096)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        spanattn.attention(q, k, k, masks.padded(k_lens=[300, 20]), page_table=table, backend="portable")
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 2**17


def bad_call(target, mask=None, **changes):
    arguments = {"q": (2, 1, 4, 32), "k": (5, 16, 2, 32), "v": (5, 16, 2, 32)}
    arguments = {name: target.randn(*changes.pop(name, shape)) for name, shape in arguments.items()}
    mask = masks.padded(k_lens=[20, 3]) if mask is None else mask
    return target.attention(**arguments, mask=mask, **{"page_table": [[0, 1], [2, -1]], **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_table": [0, 1]}, r"page_table has shape \[2\]; it must be \[sequences, columns\]"),
        ({"page_table": [[0, 1]]}, r"page_table has shape \[1, 2\]; it must be .* = \[2, 2\]"),
        ({"page_table": [[0.0, 1], [2, 3]]}, "page_table is torch.float32"),
        ({"page_table": [[0, 5], [2, 3]]}, r"page_table\[0, 1\] is 5 .* pages 0 to 4"),
        ({"first_slots": [0, 14]}, r"page_table\[1, 1\] is -1"),
        ({"first_slots": [13, 0]}, "sequence 0 needs 20 slots from .*13.* is 32"),
        ({"first_slots": [0, -1]}, r"first_slots\[1\] is -1"),
        ({"first_slots": [0]}, r"first_slots has shape \[1\]"),
        ({"first_slots": [0, 0], "mask": masks.causal()}, "how many keys follow"),
        ({"mask": masks.causal()}, r"page_table\[1, 1\] is -1"),
        ({"mask": masks.padded(k_lens=[33, 0])}, r"k_lens\[0\] is 33"),
        ({"q": (2, 4, 32), "mask": masks.packed([0, 1, 2], [0, 33, 34])}, "sequence 0 needs 33 slots"),
        ({"k": (80, 2, 32)}, r"k has shape .* \[pages, page size"),
        ({"v": (80, 2, 32)}, "v has 3 dimensions"),
        ({"v": (4, 16, 2, 32)}, "v has 4 pages but k has 5"),
        ({"k": (1, 32, 2, 32), "v": (1, 32, 2, 32), "page_table": None, "first_slots": [0, 0]}, "a page for each"),
    ],
)
def test_bad_input(target, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bad_call(target, **changes)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 70])
def test_wild_pages_and_slots_do_no_other_harm(gpu, queries):
    q, cache = gpu.randn(4, queries, 4, 32), gpu.randn(4, 16, 2, 32).fill_(1)
    table = gpu.tensor([[-1, 4, 2**30], [5, -(2**40), 0], [1, 2, 3], [1, 2, 3]])
    mask = masks.padded(k_lens=gpu.tensor([48, 48, 30, 30]))
    out = gpu.attention(q, cache, cache, mask, page_table=table, first_slots=gpu.tensor([0, -9, 2**40, 0]))
    with pytest.raises(ValueError, match=r"page_table\[0, 0\] is -1"):
        spanattn.check()
    assert out[:3].isnan().all()
    torch.testing.assert_close(out[3], torch.ones_like(out[3]))


@pytest.mark.parametrize("queries", [1, 5, 150])
@pytest.mark.parametrize("page_size", [3, 16])
@pytest.mark.parametrize("form", ["padded", "packed", "bias", "host table"])
def test_pages_that_a_window_hides_may_be_freed(target, queries, page_size, form):
    cache = Cache(target, [700, 433, 160], page_size, first=[5, 0, 30])
    hidden = torch.tensor([max(length - queries - 70, 0) for length in cache.lengths])
    slots = (hidden + torch.tensor(cache.first)).to(target.device)
    is_freed = torch.arange(cache.table.shape[1], device=target.device) < slots[:, None] // page_size
    for memory in (cache.k, cache.v):
        memory[cache.table[is_freed]] = math.nan
    # Half of them still name their page, which holds NaN.
    cache.table.masked_fill_(is_freed & (torch.rand_like(is_freed, dtype=torch.float32) < 0.5), -1)
    if form == "host table":
        cache.table = cache.table.cpu()
    if form == "packed":
        check_packed(cache, [queries] * 3, 4, "window")
    else:
        options = {"bias": target.randn(queries, cache.capacity)} if form == "bias" else {}
        check_batch(cache, queries, 4, "window", **options)


def test_a_window_hides_pages_without_lengths_too(target):
    q, (k, v) = target.randn(1, 40, 4, 32), target.randn(2, 20, 16, 2, 32)
    expected = Expected(q, k.flatten(0, 1)[None], v.flatten(0, 1)[None], reference.window(70, 0)(40, 320))
    k[:13] = v[:13] = math.nan
    table = target.tensor([[-1] * 11 + list(range(11, 20))])
    expected.assert_matches(target.run(q, k, v, masks.window(70, 0), page_table=table))


def test_gradients_are_refused(target):
    q, k, v = target.inputs(1, 1, 16)
    with pytest.raises(ValueError, match=r"q requires a gradient.*forward only"):
        target.attention(q.requires_grad_(), k, v, page_table=[[0]])
    with torch.no_grad():
        assert not target.attention(q, k, v, page_table=[[0]]).requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True], ids=["batch", "packed"])
def test_a_captured_step_follows_lengths_that_grow(gpu, is_packed):
    cache = Cache(gpu, [15, 1000, 0], 16, size=128, room=3000)
    q, lengths = gpu.randn(3, 1, 8, 128), gpu.tensor(cache.lengths, torch.int32)

    def step():
        if not is_packed:
            return gpu.attention(q, cache.k, cache.v, masks.padded(k_lens=lengths), return_lse=True, **cache.arguments)
        mask = masks.packed([0, 1, 2, 3], torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))
        out, lse = gpu.attention(q[:, 0], cache.k, cache.v, mask, return_lse=True, **cache.arguments)
        return out[:, None], lse[:, None]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = Results(*step())
    for growth in (1, 1, 200, 2700):
        cache.lengths = [length + growth for length in cache.lengths]
        cache.store(cache.lengths)
        lengths += growth
        q.normal_()
        graph.replay()
        Expected(q, cache.keys, cache.values, cache.visible(1)).assert_matches(results)
