"""Dropout: which cells it drops, and that backward drops the same."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import reference
from checks import RELATIVE_L2, Expected, assert_identical
from spanattn import masks
from spanattn._runtime import passes
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.options import Options
from spanattn._runtime.results import Wanted
from spanattn.masks import _lenient

pytestmark = pytest.mark.each_cpu_level


def revealing_inputs(target, batch, q_len, k_len, heads):
    """Equal scores and one-hot values: `out[b, i, h, j]` is zero just where cell (i, j) is hidden or dropped."""
    q, k, _ = target.inputs(batch, q_len, k_len, heads, size=8)
    return q * 0, k, target.tensor(torch.eye(k_len), q.dtype)[None, :, None].expand(batch, -1, heads, -1)


def test_the_reference_generator_gives_philoxs_known_answer():
    assert reference.philox((0, 0, 0, 0), (0, 0), rounds=10) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


# Every back end must drop these very cells. No public name takes a seed.
@pytest.mark.parametrize("seed", [0x0123456789ABCDEF, -5])
@pytest.mark.parametrize("is_packed", [False, True])
def test_cells_follow_the_specified_counters(target, seed, is_packed):
    cu_q, cu_k = [3, 22, 22, 60], [5, 26, 30, 70]
    q, k, v = revealing_inputs(target, 1 if is_packed else 2, 60, 70, heads=2)
    placement = _lenient.packed(cu_q, cu_k)._placement(q, k) if is_packed else None
    options = Options(dropout_seed=target.tensor([seed]), dropout_p=0.3, backend=target.backend)
    out = passes.forward(PlacedCall(q, k, v, placement, options), Wanted()).out
    for s in (0, 2) if is_packed else (0, 1):
        kept = (out[0, cu_q[s] : cu_q[s + 1], :, cu_k[s] : cu_k[s + 1]] if is_packed else out[s]) != 0
        queries, heads, keys = map(range, kept.shape)
        expected = [[[reference.dropout_keeps(seed, 0.3, s, h, i, j) for j in keys] for h in heads] for i in queries]
        assert kept.tolist() == expected


@pytest.mark.parametrize(("p", "size"), [(0.1, 64), (0.9, 64), (0.5, 128)])
def test_results_are_those_of_the_kept_cells(target, p, size):
    def seeded(*inputs, **options):
        torch.manual_seed(7)
        return target.run(*inputs, dropout_p=p, **options)

    kept = seeded(*revealing_inputs(target, 2, 300, 250, heads=4)).out.transpose(1, 2) != 0
    assert kept.float().mean().item() == pytest.approx(1 - p, abs=0.003)
    # Another mask, and so other tiles, must not move the dropped cells.
    q, k, v = target.inputs(2, 300, 250, heads=4, key_heads=2, size=size)
    mask = masks.window(21, 0) | masks.spans([[0, 300]], [[3, 9]])
    visible = reference.window(21, 0)(300, 250) | reference.spans([[0, 300]], [[3, 9]], None, 300, 250)
    dout = torch.randn_like(q)
    expected = Expected(q, k, v, visible, dout, dropout_factor=kept.double() / (1 - p))
    expected.assert_matches(seeded(q, k, v, mask, dout=dout))


def test_each_call_draws_from_torchs_generator(target):
    q, k, v = target.inputs(1, 20, 30)
    torch.manual_seed(3)
    first, second = (target.attention(q, k, v, dropout_p=0.5) for _ in range(2))
    assert not torch.equal(first, second)
    torch.manual_seed(3)
    target.attention(q, k, v, dropout_p=0.0)
    assert torch.equal(target.attention(q, k, v, dropout_p=0.5), first)


def test_heads_stay_independent_past_2_to_the_32_cells(target):
    q, k, v = (t.expand(-1, -1, 2, -1) for t in target.inputs(1, 65536, 65536, heads=1, size=4))
    dout = torch.randn_like(q)
    results = target.run(q, k, v, masks.window(31, 0), dout=dout, dropout_p=0.1)
    assert (results.out[:, :, 0] != results.out[:, :, 1]).float().mean() > 0.99
    # out is linear in v, so these agree only if both passes drop the same cells.
    forward_sum, backward_sum = ((a.double() * b).sum().item() for a, b in ((dout, results.out), (results.dv, v)))
    rounding = 4 * RELATIVE_L2[target.dtype] * results.out.double().norm().item()
    assert forward_sum == pytest.approx(backward_sum, abs=rounding)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_drops_the_same_cells(target, use_reentrant):
    inputs = target.inputs(2, 40, 50)

    def layer(q, k, v):
        return target.attention(q, k, v, masks.causal(), dropout_p=0.4).square()

    def gradients(function):
        torch.manual_seed(5)
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        function(*leaves).sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_identical(gradients(lambda *qkv: checkpoint(layer, *qkv, use_reentrant=use_reentrant)), gradients(layer))
