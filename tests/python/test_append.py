"""Appending to caches: every byte of the cache and its guards is compared."""

import pytest
import torch

import reference
import spanattn
from checks import Expected, Results
from paged_cache import Cache, assert_same_bits, cumulative, rotary_tables, rotated
from spanattn import masks
from spanattn._runtime.new_tokens import NewTokens

# float64 takes the PyTorch operations that serve other devices.
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@each_dtype
@pytest.mark.parametrize("page_size", [1, 3, 16, None])
@pytest.mark.parametrize("sizes", [(64, 32), (5, 7)], ids=["aligned", "odd"])
def test_a_batch(portable, dtype, page_size, sizes):
    for first, count in ((None, 1), ([4, 0, 17], 70)):
        cache = Cache(portable, [15, 0, 40], page_size, 3, *sizes, first=first, room=count, dtype=dtype)
        expected, lengths = cache.memory_after([count] * 3), portable.tensor(cache.lengths, torch.int32)
        new_lengths = spanattn.append(cache.k, cache.v, *cache.next_batch(count), lengths, **cache.arguments)
        assert_same_bits(cache.memory, expected)
        assert_same_bits([new_lengths, lengths], [lengths + count, portable.tensor(cache.lengths, torch.int32)])


@each_dtype
def test_packed_tokens_among_others(portable, dtype):
    cache, counts = Cache(portable, [15, 0, 40, 3, 8], 16, room=50, dtype=dtype), [0, 50, 1, 0, 7]
    expected = cache.memory_after(counts)
    k, v = (torch.nn.functional.pad(t, (0, 0, 0, 0, 2, 3), value=5) for t in cache.next_tokens(counts))
    offsets = portable.tensor(cumulative(counts)) + 2
    new_lengths = spanattn.append(cache.k, cache.v, k, v, cache.lengths, cu_seqlens=offsets, **cache.arguments)
    assert_same_bits(cache.memory, expected)
    assert new_lengths.tolist() == [15, 50, 41, 3, 15]


@each_dtype
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(("size", "pairs"), [(128, 64), (64, 16), (16, 3), (7, 3)])
@pytest.mark.parametrize("is_packed", [False, True], ids=["batch", "packed"])
def test_rotary_embedding(portable, dtype, interleaved, size, pairs, is_packed):
    cache = Cache(portable, [15, 0, 40], 16, 2, size, first=[3, 0, 9], room=5, dtype=dtype)
    counts, firsts = ([5, 0, 2], [7, 0, 43]) if is_packed else ([5] * 3, cache.lengths)
    cos, sin = rotary_tables(portable, 45, pairs, torch.float32 if is_packed else dtype)
    (k, v), q = cache.next_tokens(counts), portable.randn(sum(counts), 6, size, dtype=dtype)
    position = torch.cat([torch.arange(first, first + count) for first, count in zip(firsts, counts, strict=True)])
    exact_k, exact_q = (rotated(tensor, cos[position], sin[position], interleaved) for tensor in (k, q))
    for row, length, own in zip(cache.keys, cache.lengths, exact_k.split(counts), strict=True):
        row[length : length + len(own)] = own
    expected = cache.memory_after(counts)

    options = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved, **cache.arguments}
    if is_packed:
        options.update(cu_seqlens=cumulative(counts), positions=firsts)
    else:
        q, k, v = (tensor.unflatten(0, (3, 5)) for tensor in (q, k, v))
    _, turned = spanattn.append(cache.k, cache.v, k, v, portable.tensor(cache.lengths), q=q, **options)
    # One rounding of a float32 result.
    atol = 4 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    tolerance = {"rtol": torch.finfo(dtype).eps, "atol": atol, "equal_nan": True}
    torch.testing.assert_close(turned.flatten(0, -3), exact_q.to(dtype), **tolerance)
    torch.testing.assert_close(cache.memory[0], expected[0], **tolerance)
    assert_same_bits(cache.memory[1:], expected[1:])


def test_input_in_any_form(portable):
    forms = (
        lambda t: t.tolist(),
        lambda t: t.cpu().short(),
        lambda t: torch.stack([t, t + 1], -1).long()[..., 0],
    )
    for form in forms:
        cache = Cache(portable, [15, 0], 4, first=[1, 2], room=3)
        expected, (k, v) = cache.memory_after([3, 3]), cache.next_batch(3)
        arguments = {name: form(t) for name, t in {**cache.arguments, "lengths": portable.tensor([15, 0])}.items()}
        identity = {"rotary_cos": torch.ones(1, 1).expand(18, 8), "rotary_sin": torch.zeros(8, 18).T}
        k, v = k.transpose(1, 2).contiguous().transpose(1, 2), torch.stack([v, v], 4)[..., 0]
        spanattn.append(cache.k, cache.v, k, v, **arguments, **identity)
        assert_same_bits(cache.memory, expected)


def test_one_length_for_all_and_a_cache_laid_out_by_head(portable):
    (_, k, v), memory = portable.inputs(2, 0, 3), portable.randn(2, 2, 2, 9, 32)
    expected = memory.clone()
    expected[:, :, :, 4:7] = torch.stack([k, v]).transpose(2, 3)
    assert spanattn.append(*memory.transpose(2, 3), k, v, 4).tolist() == [7, 7]
    assert torch.equal(memory, expected)


@each_dtype
@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "slots"), [(0, 1, 2, 4), (2, 0, 2, 4), (2, 1, 0, 4), (2, 0, 2, 0)]
)
def test_sizes_of_zero(portable, dtype, batch, tokens, heads, slots):
    cache, k = portable.randn(2, slots, heads, 8, dtype=dtype), portable.randn(batch, tokens, heads, 8, dtype=dtype)
    cos, sin = rotary_tables(portable, 4, 2, dtype)
    lengths, q = spanattn.append(cache, cache.clone(), k, k, 0, q=k, rotary_cos=cos, rotary_sin=sin)
    assert (lengths.tolist(), q.shape) == ([tokens] * batch, k.shape)


@each_dtype
@pytest.mark.parametrize("fitting", [2, 0])
def test_unchecked_tokens_without_a_place_are_skipped(portable, dtype, fitting):
    memory, k = portable.randn(2, 6, 4, 2, 8, dtype=dtype), portable.randn(9, 3, 2, 8, dtype=dtype)
    far = 2**63 - 1
    # The first has room for some of its tokens. Then come bad lengths, pages, first slots and positions.
    arguments = {
        "lengths": [8 - fitting, far, -1, 0, 0, 0, 0, 0, 4],
        "page_table": [[0, 2], [0, 1], [0, 1], [4, 0], [-1, 0], [0, 1], [0, 1], [1, 9], [9, 3]],
        "first_slots": [0, far, 1, 0, 0, -1, 8, 0, 0],
        "positions": [0, 0, 0, 0, 0, 0, 0, far, -3],
    }
    expected, turned = memory.clone(), k.clone()
    turned[7:] = torch.nan
    expected[:, 3, 4 - fitting :] = k[0, :fitting]
    expected[0, [2, 4], :3], expected[1, [2, 4], :3] = turned[7:], k[7:]
    arguments = {name: portable.tensor(values) for name, values in arguments.items()}
    arguments.update(q=k, rotary_cos=k.new_ones(3, 4), rotary_sin=k.new_zeros(3, 4))
    if portable.device == "cpu":  # where a call would be refused
        lengths, q = torch.empty_like(arguments["lengths"]), torch.empty_like(k)
        spanattn.portable.append(NewTokens(*memory[:, 1:5], k, k, **arguments), lengths, q)
    else:
        lengths, q = spanattn.append(*memory[:, 1:5], k, k, **arguments)
        with pytest.raises(ValueError, match="an earlier call"):
            spanattn.check()
    torch.testing.assert_close((memory, q), (expected, turned), rtol=0, atol=0, equal_nan=True)
    assert lengths.tolist() == [11 - fitting, 2**31 - 1, -1, 3, 3, 3, 3, 3, 7]


TABLES = {"rotary_cos": (8, 4), "rotary_sin": (8, 4)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [0, 7]}, "sequence 1 needs 9 slots, but its capacity in k_cache is 8"),
        ({"lengths": [0, -1]}, r"lengths\[1\] is -1"),
        ({"lengths": [0]}, r"lengths has shape \[1\]"),
        ({"lengths": [0.0, 1.0]}, "lengths is torch.float32"),
        ({"first_slots": [0, 6]}, "sequence 1 needs 3 slots from"),
        ({"page_table": [[0, 9], [3, 0]]}, r"page_table\[1, 0\] is 3"),
        ({"k": (2, 9, 2, 8), "v": (2, 9, 2, 8)}, "k has 9 tokens for each sequence"),
        ({"k": (2, 2, 1, 8)}, r"k has shape \[2, 2, 1, 8\]"),
        ({"v": (2, 1, 2, 8)}, r"v has shape \[2, 1, 2, 8\]"),
        ({"v": None}, "v is a NoneType"),
        ({"v_cache": (3, 5, 2, 8)}, "v_cache has shape"),
        ({"k": torch.zeros(2, 2, 2, 8).half()}, "k is float16 but k_cache is float32"),
        ({"k": torch.zeros(2, 2, 2, 8).requires_grad_()}, "k requires a gradient"),
        ({"v_cache": torch.zeros(1, 4, 2, 8).expand(3, -1, -1, -1)}, "v_cache (has a stride of 0|is on cpu)"),
        ({"cu_seqlens": [0, 1, 2]}, "cu_seqlens needs a batch of one"),
        ({"k": (2, 2, 8), "v": (2, 2, 8), "cu_seqlens": [0, 1, 3]}, r"cu_seqlens\[2\] is 3"),
        ({"q": (2, 2, 2, 8)}, "q is given, which needs rotary_cos"),
        ({"rotary_cos": (8, 4)}, "rotary_sin is absent"),
        ({**TABLES, "rotary_sin": [[0.0]]}, "rotary_sin is a list"),
        ({**TABLES, "rotary_cos": (8, 5)}, "have only 4 pairs"),
        ({**TABLES, "positions": [0, 7]}, r"positions\[1\] is 7 .* has 8 positions"),
        ({**TABLES, "q": (2, 8, 2, 8)}, r"lengths\[1\] is 1 and 8 tokens"),
        ({**TABLES, "q": (3, 2, 2, 8)}, "q has 3 sequences but k has 2"),
    ],
)
def test_bad_input_writes_nothing(portable, changes, message):
    shapes = {"k_cache": (3, 4, 2, 8), "v_cache": (3, 4, 2, 8), "k": (2, 2, 2, 8), "v": (2, 2, 2, 8)}
    given = {**shapes, "lengths": [0, 1], "page_table": [[0, 9], [1, 2]], **changes}
    arguments = {name: portable.randn(*value) if isinstance(value, tuple) else value for name, value in given.items()}
    before = arguments["k_cache"].clone()
    with pytest.raises((ValueError, TypeError), match=message):
        spanattn.append(**arguments)
    assert torch.equal(arguments["k_cache"], before)


def test_autograd_learns_of_the_write(portable):
    k, k_cache, v_cache = portable.inputs(1, 1, 4)
    product = (k.clone().requires_grad_() * v_cache).sum()
    spanattn.append(k_cache, v_cache, k, k, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def decoding_step(target, cache):
    def step(q, k, v, lengths):
        lengths = spanattn.append(cache.k, cache.v, k, v, lengths, page_table=cache.table)
        mask = masks.padded(k_lens=lengths) & masks.causal()
        return lengths, *target.attention(q, cache.k, cache.v, mask, page_table=cache.table, return_lse=True)

    return step


def check_step(cache, q, out, lse):
    cache.lengths = [length + q.shape[1] for length in cache.lengths]
    visible = cache.visible(q.shape[1], reference.causal)
    Expected(q, cache.keys, cache.values, visible).assert_matches(Results(out, lse))


def test_a_step_compiles_to_one_graph(native):
    torch.compiler.reset()
    cache = Cache(native, [15, 70], 16, room=4)
    step = torch.compile(decoding_step(native, cache), fullgraph=True, backend="aot_eager")
    lengths, expected = native.tensor(cache.lengths), cache.memory_after([4, 4])
    for _ in range(2):
        q = native.randn(2, 2, 4, 32)
        lengths, out, lse = step(q, *cache.next_batch(2), lengths)
        check_step(cache, q, out, lse)
    assert_same_bits(cache.memory, expected)


@pytest.mark.gpu
def test_a_captured_step_decodes_on(gpu):
    cache = Cache(gpu, [14, 1020, 0], 16, size=128, room=20)
    step, expected = decoding_step(gpu, cache), cache.memory_after([20] * 3)
    q, (k, v), lengths = gpu.randn(3, 1, 8, 128), cache.next_batch(1), gpu.tensor(cache.lengths, torch.int32)
    step(q, k, v, lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        new_lengths, out, lse = step(q, k, v, lengths)
        lengths.copy_(new_lengths)
    for _ in range(20):
        for static, tensor in zip((q, k, v), (torch.randn_like(q), *cache.next_batch(1)), strict=True):
            static.copy_(tensor)
        graph.replay()
        check_step(cache, q, out, lse)
    assert_same_bits(cache.memory, expected)
