"""The ways in which attention kernels are known to break."""

import math

import pytest
import torch

import reference
from checks import Expected, assert_identical, assert_l2_close, assert_lse_close
from spanattn import masks

pytestmark = pytest.mark.each_cpu_level

HALVES = [torch.bfloat16, torch.float16]


def test_fully_masked_rows_of_a_dense_mask(target):
    visible = reference.spans([[0, 4]], [[0, 4]], None, 8, 8)
    results = target.check(*target.inputs(1, 8, 8, heads=1, size=8), masks.dense(visible), visible)
    assert not results.dk[:, 4:].any()
    assert not results.dv[:, 4:].any()


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_the_lowest_finite_value_hides_a_cell(target, dtype):
    visible = reference.everything(441, 441)
    visible[:, :128] = visible[200] = False
    added = torch.zeros(441, 441, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
    inputs = target.inputs(1, 441, 441, heads=1, size=64, dtype=dtype if dtype in HALVES else None)
    target.check(*inputs, masks.dense(added), visible)


def test_no_finite_number_stands_in_for_minus_infinity(target):
    q, k, v = target.inputs(1, 1, 64, heads=16, key_heads=1, size=128, dtype=torch.bfloat16)
    q.fill_(1)
    k.fill_(-1e5 / 128)[:, 0] = -95000 / 128
    assert torch.equal(target.run(q, k, v, scale=1.0).out, v[:, :1].expand_as(q))


def test_a_single_very_negative_score(target):
    q, _, v = (3 * tensor for tensor in target.inputs(1, 1, 1, heads=1, size=16, dtype=torch.float16))
    dout = torch.randn_like(q)
    results = target.run(q, -20 * q, v, dout=dout)
    Expected(q, -20 * q, v, None, dout).assert_matches(results)
    assert torch.equal(results.dv, dout)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("scale", [2.0**10, -(2.0**40), 2.0**100])
def test_huge_scores_share_the_weight_among_their_ties(target, dtype, scale):
    # Small integers make every score exact, in float32 as in float64.
    q, k, v = target.inputs(1, 140, 300, size=16, dtype=dtype)
    q, k, dout, visible = q.round(), k.round(), torch.randn_like(q), reference.causal(140, 300)
    exact = Expected(q, k, v, visible, dout, scale=scale).exact
    results = target.run(q, k, v, masks.causal(), dout=dout, scale=scale)
    assert_lse_close(results.lse, exact.lse)
    assert_l2_close(results.out, exact.out, dtype)
    assert_l2_close(results.dv, exact.dv, dtype, "dv")
    if dtype == torch.bfloat16:  # float16 cannot hold these
        assert_l2_close(results.dq, exact.dq, dtype, "dq")
        assert_l2_close(results.dk, exact.dk, dtype, "dk")


def test_huge_inputs_under_the_default_scale(target):
    q, k, v = target.inputs(1, 140, 300, size=16, dtype=torch.bfloat16)
    q, k = q.round() * 2.0**30, k.round() * 2.0**20
    assert_l2_close(target.attention(q, k, v), Expected(q, k, v).exact.out, torch.bfloat16)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("direction", [1, -1])
def test_scores_that_climb_or_fall_along_the_keys(target, dtype, direction):
    q, k, v = target.inputs(1, 130, 900, size=16, dtype=dtype)
    q[..., 0], k[..., 0] = 4, direction * torch.arange(900, device=target.device)[:, None] // 4
    dout = torch.randn_like(q)
    Expected(q, k, v, None, dout).assert_matches(target.run(q, k, v, dout=dout), unit_normal=False)


@pytest.mark.parametrize("mask", [masks.padded(k_lens=[1]), masks.packed([0, 2], [0, 1])], ids=["padded", "packed"])
def test_nan_in_a_hidden_key(target, mask):
    q, k, v = target.inputs(1, 2, 2, heads=1, size=4)
    dout = torch.randn_like(q)
    clean = target.run(q, k, v, mask, dout=dout)
    k[0, 1, 0, 0] = math.nan
    assert_identical(target.run(q, k, v, mask, dout=dout), clean)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("poisoned", ["q", "k", "v", "dout"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_nan_stays_in_its_own_sequence(target, dtype, poisoned, poison):
    mask = masks.packed(target.tensor([0, 50, 70, 260]))
    inputs = dict(zip("qkv", target.inputs(None, 260, 260, dtype=dtype), strict=True))
    inputs["dout"] = torch.randn_like(inputs["q"])
    # A GPU kernel sums at most two terms into these dq, in which order does not matter.
    deterministic = target.backend not in ("sm90", "sm80")
    clean = target.run(mask=mask, deterministic=deterministic, **inputs)
    inputs[poisoned][60, :, :] = poison
    results = target.run(mask=mask, deterministic=deterministic, **inputs)
    for others in (slice(0, 50), slice(70, None)):
        assert_identical([result[others] for result in results], [result[others] for result in clean])
    for name in {"q": ["out", "dk"], "k": ["out", "dq"], "v": ["out", "dq"], "dout": ["dq", "dk", "dv"]}[poisoned]:
        assert not getattr(results, name)[60].isfinite().any(), name


@pytest.mark.parametrize("poisoned", ["q", "k", "v"])
@pytest.mark.parametrize("mask", [None, masks.packed([0, 20, 200])], ids=["plain", "packed"])
def test_nan_in_an_attended_token_reaches_just_what_depends_on_it(target, poisoned, mask):
    inputs = dict(zip("qkv", target.inputs(None, 200, 200, dtype=torch.bfloat16), strict=True))
    inputs[poisoned][150, 1, 3] = math.nan
    first = 0 if mask is None else 20
    expected = torch.zeros(200, 2, 32, dtype=torch.bool)
    expected[150 if poisoned == "q" else slice(first, None), 1, 3 if poisoned == "v" else slice(None)] = True
    results = target.run(mask=mask, **inputs)
    assert torch.equal(results.out.isnan().cpu(), expected)
    assert torch.equal(results.lse.isnan().cpu(), expected.all(2))
    assert torch.equal(target.attention(mask=mask, **inputs).isnan().cpu(), expected)


def test_keyless_queries_ignore_what_they_hold(target):
    q, k, v = target.inputs(1, 150, 100)
    dout, dlse = torch.randn_like(q), target.randn(1, 150, 2)
    clean = target.run(q, k, v, masks.causal(), dout=dout, dlse=dlse)
    q[:, :50] = dout[:, :50] = dlse[:, :50] = math.nan
    assert_identical(target.run(q, k, v, masks.causal(), dout=dout, dlse=dlse), clean)


def test_negative_window_bounds_are_offsets(target):
    q, k, v = target.inputs(1, 1024, 1024, heads=1, size=128)
    target.check(q, k, v, masks.causal() & masks.window(None, -3), reference.everything(1024, 1024).tril(-3))


@pytest.mark.parametrize(
    ("align", "q_len", "k_len", "counts"),
    [
        ("bottom_right", 2, 5, [4, 5]),
        ("bottom_right", 5, 2, [0, 0, 0, 1, 2]),
        ("top_left", 2, 5, [1, 2]),
        ("top_left", 5, 2, [1, 2, 2, 2, 2]),
    ],
)
def test_causal_alignment(target, align, q_len, k_len, counts):
    lse = target.run(*target.inputs(1, q_len, k_len, heads=1), masks.causal(align), scale=0.0).lse
    assert lse.flatten().exp().round().tolist() == counts


def test_nan_in_unused_cache_slots(target):
    q, k, v = target.inputs(4, 1, 128, heads=8, size=64, dtype=torch.bfloat16)
    inside = reference.padded([1] * 4, [32, 64, 96, 48], 1, 128)
    target.check(q, k, v, masks.padded(k_lens=target.tensor([32, 64, 96, 48])), inside, inside=inside)


def test_tokens_past_the_last_sequence_get_zeros(target):
    q, k, v = target.inputs(None, 698, 698, heads=4, size=64, dtype=torch.bfloat16)
    inside = reference.packed([0, 137, 486], [0, 137, 486], 698, 698)
    results = target.check(q, k, v, masks.packed(target.tensor([0, 137, 486])), inside, inside=inside)
    assert not any(result[486:].any() for result in (results.out, results.dq, results.dk, results.dv))


@pytest.mark.timeout(60)
def test_empty_sequences(target):
    layout = ([0, 0, 0, 1023], [0, 0, 1, 2046], 1023, 2046)
    q, k, v = target.inputs(None, 1023, 2046, heads=1 if target.device == "cpu" else 32, size=128, dtype=torch.bfloat16)
    inside = reference.packed(*layout)
    target.check(q, k, v, masks.packed(*map(target.tensor, layout[:2])), inside, inside=inside)


def test_one_token_after_empty_sequences(target):
    q, k, v = target.inputs(None, 1, 1, heads=21, key_heads=7, size=120, dtype=torch.bfloat16)
    assert torch.equal(target.run(q, k, v, masks.packed(target.tensor([0, 0, 0, 0, 1]))).out, v.repeat_interleave(3, 1))


@pytest.mark.parametrize("cu_q", [[0], [0, 4]], ids=["no sequences", "no keys"])
def test_packings_without_cells(target, cu_q):
    nothing = torch.zeros(1, 1, 4, 4, dtype=torch.bool)
    mask = masks.packed(target.tensor(cu_q), target.tensor([0] * len(cu_q)))
    target.check(*target.inputs(None, 4, 4), mask, nothing, inside=nothing)


@pytest.mark.parametrize("mask", [None, masks.causal()], ids=["plain", "causal"])
@pytest.mark.parametrize("shape", [(0, 3952, 16, 10), (2, 0, 0, 2), (2, 0, 5, 2), (2, 5, 0, 2), (2, 5, 5, 0)], ids=str)
def test_sizes_of_zero(target, shape, mask):
    batch, q_len, _, heads = shape
    q, k, v = target.inputs(*shape, size=64, dtype=torch.float16)
    results = target.run(q, k, v, mask, dout=torch.randn_like(q))
    assert torch.equal(results.lse, torch.full((batch, q_len, heads), -math.inf, device=target.device))
    assert_identical([results.out, *results[2:]], [torch.zeros_like(tensor) for tensor in (q, q, k, v)])
    assert torch.equal(target.attention(q, k, v, mask), results.out)


@pytest.mark.parametrize(("batch", "heads"), [(0, 2), (2, 0)])
def test_a_block_map_without_rows_or_heads(target, batch, heads):
    q, k, v = target.inputs(batch, 5, 5, heads)
    keep = target.tensor([True]).expand(batch, heads, 1, 1)
    assert target.run(q, k, v, masks.blocks(keep), dout=q).out.shape == q.shape


def test_head_sizes_of_zero(float32_target):
    q, k, v = float32_target.inputs(1, 3, 5)
    assert torch.equal(
        float32_target.attention(q[..., :0], k[..., :0], v), float32_target.attention(q, k, v, scale=0.0)
    )
    out, lse = float32_target.attention(q, k, v[..., :0], return_lse=True)
    assert out.shape == (1, 3, 2, 0)
    assert torch.equal(lse, float32_target.run(q, k, v).lse)


@pytest.mark.parametrize(("batch", "tokens", "heads"), [(65536, 4, 2), (1, 10, 65536)])
def test_more_rows_or_heads_than_a_grid_axis_holds(target, batch, tokens, heads):
    q, k, v = target.inputs(
        batch, tokens, tokens, heads, size=8, dtype=None if target.device == "cpu" else torch.float16
    )
    results = target.check(q, k, v)
    Expected(q, k, v).assert_matches(results._replace(out=target.attention(q, k, v)))


def test_a_mask_for_each_of_more_rows_than_a_grid_axis_holds(target):
    q_lens, k_lens = torch.randint(0, 5, (2, 66_000))
    inside = (torch.arange(4)[:, None] < q_lens.view(-1, 1, 1, 1)) & (torch.arange(4) < k_lens.view(-1, 1, 1, 1))
    mask = masks.padded(target.tensor(q_lens), target.tensor(k_lens))
    target.check(*target.inputs(66_000, 4, 4, heads=1, size=8), mask, inside, inside=inside)


def test_a_mask_for_each_of_more_heads_than_a_grid_axis_holds(target):
    keep = torch.rand(66_000, 2, 2) < 0.7
    visible = reference.blocks(keep, 2, 2, 4, 4)
    target.check(*target.inputs(1, 4, 4, heads=66_000, size=8), masks.blocks(target.tensor(keep), 2), visible)


def check_sequences_of_four_tokens(target, sequences, **shape):
    q, k, v = target.inputs(sequences, 4, 4, **shape)
    dout, mask = torch.randn_like(q), masks.packed(torch.arange(0, 4 * sequences + 1, 4, device=target.device))
    results = target.run(*(tensor.flatten(0, 1) for tensor in (q, k, v)), mask, dout=dout.flatten(0, 1))
    Expected(q, k, v, None, dout).assert_matches(results._make(result.unflatten(0, (-1, 4)) for result in results))


def test_twelve_thousand_sequences_of_four_tokens(target):
    check_sequences_of_four_tokens(target, 12288, size=16)


def test_more_sequences_than_a_grid_axis_holds(native):
    check_sequences_of_four_tokens(native, 66_000, heads=1, size=8)


def test_broadcast_keys_under_a_dense_mask(target):
    size = 512 if target.backend == "portable" else 256
    q, k, v = target.inputs(1, 20, 33, heads=1, size=size, dtype=torch.bfloat16)
    visible = torch.rand(20, 33) < 0.8
    target.check(*(tensor.expand(2, -1, 3, -1) for tensor in (q, k, v)), masks.dense(visible), visible)


def test_a_decoded_row_ignores_its_batch_mates(target):
    q, k, v = target.inputs(None, 11, 19802 + 50, heads=14, key_heads=2, size=64, dtype=torch.bfloat16)
    first, second = (
        target.run(q[:n], k, v, masks.packed([0, 1, n], [0, 19802, 19852]), deterministic=True) for n in (10, 11)
    )
    assert_identical([first.out[0], first.lse[0]], [second.out[0], second.lse[0]])


def test_a_causal_pattern_given_as_blocks(target):
    keep = reference.causal(5, 5)
    mask = masks.blocks(target.tensor(keep)) & masks.causal()
    target.check(*target.inputs(1, 640, 640, size=64), mask, reference.causal(640, 640))
