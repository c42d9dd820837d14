"""What is particular to the GPU's forward kernels: their configurations and planner."""

import pytest
import torch

import reference
import spanattn
from spanattn import masks
from spanattn.masks import _lenient

pytestmark = pytest.mark.gpu

HALF_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
HEAD_SIZES = pytest.mark.parametrize(("size", "value_size"), [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)])


def check_forward(gpu, q, k, v, mask=None, visible=None, **options):
    return gpu.check(q, k, v, mask, visible, gradients=False, **options)


@HALF_DTYPES
@HEAD_SIZES
@pytest.mark.parametrize("q_len", [2048, 2100, 2250])  # the last pair is whole, half empty, or ragged
def test_long_unmasked_sequences(gpu, dtype, size, value_size, q_len):
    check_forward(gpu, *gpu.inputs(2, q_len, 2077, 8, 4, size, value_size, dtype))


@pytest.mark.parametrize(("size", "value_size"), [(40, 8), (96, 56), (72, 72), (136, 72), (200, 248), (100, 96)])
def test_long_rows_of_narrow_heads_with_nan_beside_them(gpu, size, value_size):
    def beside_nan(tensor):
        return tensor.new_full((*tensor.shape[:-1], 256), torch.nan)[..., : tensor.shape[-1]].copy_(tensor)

    q, k, v = map(beside_nan, gpu.inputs(1, 200, 4500, 2, 2, size, value_size))
    check_forward(gpu, q, k, v, plain_options={}, deterministic=True)  # which keeps a row in one piece


@HEAD_SIZES
def test_long_packed_sequences_with_nan_between(gpu, size, value_size):
    cu_q, cu_k = [3, 2300, 2300, 6400], [70, 71, 300, 6100]
    inside = reference.packed(cu_q, cu_k, 6500, 6200)
    q, k, v = gpu.inputs(1, 6500, 6200, 4, 2, size, value_size)
    check_forward(gpu, q, k, v, _lenient.packed(gpu.tensor(cu_q), gpu.tensor(cu_k)), inside, inside=inside)


@HEAD_SIZES
@pytest.mark.parametrize("q_len", [5, 2100])
def test_short_tiles_of_tensors_with_nothing_mapped_before_them(gpu, size, value_size, q_len):
    torch.cuda.empty_cache()
    inputs = gpu.inputs(1, q_len, q_len + 2, 4, 4, size, value_size)
    # Each takes a mapping of its own.
    placed = [x.new_empty(1 << 29)[: x.numel()].view(x.shape).copy_(x) for x in inputs]
    check_forward(gpu, *placed)


@pytest.mark.parametrize(("block_queries", "tile_queries"), [(256, 256), (128, 128)])
def test_tiles_pair_where_their_rows_are_equal(gpu, block_queries, tile_queries):
    q, k, v = gpu.inputs(1, 2100, 2100, 20, size=128)
    keep = torch.rand(20, -(-2100 // block_queries), 33) < 0.5
    mask = masks.blocks(keep.cuda(), (block_queries, 64))
    shapes = [spanattn.explain(q, k, v, some, backend=gpu.backend).tile_shape for some in (None, mask)]
    assert shapes == ([(256, 128), (tile_queries, 128)] if gpu.backend == "sm90" else [(128, 64)] * 2)
    check_forward(gpu, q, k, v, mask, reference.blocks(keep, block_queries, 64, 2100, 2100))


def test_sm80_takes_its_small_tiles_on_request(monkeypatch):
    q = torch.zeros(1, 80, 1, 64, device="cuda", dtype=torch.bfloat16)
    monkeypatch.setenv("SPANATTN_SM80_TILES", "small")
    assert spanattn.explain(q, q, q, backend="sm80").tile_shape == (128, 64)
    monkeypatch.setenv("SPANATTN_SM80_TILES", "")
    is_large = torch.cuda.get_device_properties(0).shared_memory_per_block_optin > 99 * 1024
    assert spanattn.explain(q, q, q, backend="sm80").tile_shape == (128, 128 if is_large else 64)
    monkeypatch.setenv("SPANATTN_SM80_TILES", "tiny")
    with pytest.raises(ValueError, match="SPANATTN_SM80_TILES is 'tiny'"):
        spanattn.attention(q, q, q, backend="sm80")


@pytest.mark.parametrize("count", [33, 3000])
def test_many_spans_on_the_device(gpu, count):
    tokens = 5000
    begins = torch.randint(0, tokens, (2, count))
    ends = (begins + torch.randint(0, 200, (2, count))).clamp(max=tokens)
    q_ranges, k_ranges = torch.stack([begins, ends], -1)
    kinds = torch.randint(0, 4, (count,))
    visible = reference.spans(q_ranges.tolist(), k_ranges.tolist(), kinds.tolist(), tokens, tokens)
    mask = masks.spans(q_ranges.cuda(), k_ranges.cuda(), kinds.cuda())
    check_forward(gpu, *gpu.inputs(1, tokens, tokens, size=128), mask, visible)


def test_more_tall_spans_than_the_plan_can_list(gpu):
    tokens, count = 8192, 8000
    keys = torch.randint(0, 512, (count, 1)) // 3 * 3
    q_ranges, k_ranges = torch.tensor([[100, tokens]]).repeat(count, 1), torch.cat([keys, keys + 1], 1)
    visible = torch.zeros(tokens, 512, dtype=torch.bool)
    visible[100:, keys[:, 0]] = True
    check_forward(gpu, *gpu.inputs(1, tokens, 512), masks.spans(q_ranges.cuda(), k_ranges.cuda()), visible)


def test_more_distinct_stretches_of_keys_than_a_row_has_strips(gpu):
    keys = 128 * 32 * 80
    k_ranges = [
        [begin + word % 31 * 128, begin + word % 31 * 128 + 50] for word, begin in enumerate(range(0, keys, 4096))
    ]
    q_ranges = [[0, 40]] * len(k_ranges)
    visible = reference.spans(q_ranges, k_ranges, None, 50, keys)
    check_forward(gpu, *gpu.inputs(1, 50, keys, 1), masks.spans(q_ranges, k_ranges), visible)


def test_more_sequences_than_the_planner_has_threads(gpu):
    offsets = torch.randint(0, 5, (1500,)).cumsum(0)
    tokens = int(offsets[-1]) + 3
    inside, visible = (
        reference.packed(offsets.tolist(), offsets.tolist(), tokens, tokens, rule)
        for rule in (reference.everything, reference.causal)
    )
    check_forward(
        gpu, *gpu.inputs(1, tokens, tokens), _lenient.packed(offsets.cuda()) & masks.causal(), visible, inside=inside
    )


@pytest.mark.usefixtures("unaudited")
@pytest.mark.parametrize("seed", range(6))
def test_garbage_on_the_device_is_clamped_as_on_portable(gpu, seed):
    torch.manual_seed(seed)

    def garbage(*shape):
        wild = torch.randint(-(2**62), 2**62, shape, device="cuda")
        return torch.where(torch.rand(shape, device="cuda") < 0.1, wild, torch.randint(-50, 750, shape, device="cuda"))

    layout = masks.packed(garbage(6), garbage(6)) if seed % 2 else masks.padded(garbage(1), garbage(1))
    mask = layout & (masks.spans(garbage(60, 2), garbage(60, 2), garbage(60)) | masks.window(3, 3))
    check_forward(gpu, *gpu.inputs(1, 700, 650), mask, mask.to_dense(700, 650))


@HEAD_SIZES
def test_float32_output_is_not_rounded(gpu, size, value_size):
    q, k, v = gpu.inputs(2, 300, 1, 3, 3, size, value_size - 2)
    out = gpu.attention(q, k, v, masks.padded(q_lens=[300, 100]), out_dtype=torch.float32)
    expected = v.float().repeat(1, 300, 1, 1)
    expected[1, 100:] = 0
    torch.testing.assert_close(out, expected, rtol=1e-6, atol=0)
