"""DTensors on a mesh of 2 x 2 processes give the whole problem's results and gradients."""

from functools import cache

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import spanattn
from spanattn import masks
from worlds import World

BATCH, HEADS, WHOLE = Shard(0), Shard(2), Replicate()


@pytest.fixture(scope="module")
def world():
    yield (world := World(4))
    world.close()


@cache
def mesh():
    return init_device_mesh("cpu", (2, 2))


def compare(placements, kept, batch=4, key_heads=4, is_compiled=False):
    torch.manual_seed(0)
    shapes = [(batch, 12, 8, 8), *[(batch, 12, key_heads, 8)] * 2, (8, 12, 12), (8,), (batch, 1, 1, 12)]
    whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
    lengths, slopes, keep = torch.randint(1, 13, (batch,)), torch.rand(batch, 8), torch.rand(8, 3, 3) < 0.8
    ids = torch.arange(12) // (5 + torch.arange(batch)[:, None])
    holes = masks.from_function(lambda b, h, i, j: (i + j + b + 2 * h) % 7 > 0, 12, 12, batch, 8)

    def attend(q, k, v, bias, sinks, added):
        mask = masks.padded(lengths) & masks.causal() & masks.blocks(keep, 4) & masks.dense(added)
        mask &= masks.documents(ids) & holes
        return spanattn.attention(q, k, v, mask, bias=bias, sinks=sinks, alibi_slopes=slopes, return_lse=True)

    # The sinks are a DTensor too, and the bias and the dense mask stay plain.
    spread = [distribute_tensor(tensor.detach(), mesh(), placements).requires_grad_() for tensor in whole[:3]]
    spread += [whole[3], distribute_tensor(whole[4].detach(), mesh(), [WHOLE, Shard(0)]).requires_grad_(), whole[5]]
    out, lse = (torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend)(*spread)
    assert out.placements == lse.placements == tuple(kept)

    def with_gradients(out, lse, inputs):
        gradients = torch.autograd.grad(out.square().sum() + lse.clamp(min=-9).sum(), inputs)
        return [out, lse, *(g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients)]

    got = with_gradients(out.full_tensor(), lse.full_tensor(), spread)
    torch.testing.assert_close(got, with_gradients(*attend(*whole), whole), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("placements", "kept", "settings"),
    [
        ([BATCH, HEADS], [BATCH, HEADS], {}),
        ([BATCH, HEADS], [BATCH, HEADS], {"is_compiled": True}),
        ([HEADS, HEADS], [HEADS, HEADS], {}),
        ([HEADS, HEADS], [HEADS, HEADS], {"key_heads": 1}),
        ([HEADS, HEADS], [HEADS, WHOLE], {"key_heads": 2}),
        ([BATCH, HEADS], [WHOLE, HEADS], {"batch": 3}),
        ([Shard(3), BATCH], [WHOLE, BATCH], {}),
    ],
    ids=str,
)
def test_results_and_gradients(world, placements, kept, settings):
    world.run(compare, placements, kept, **settings)


def decode():
    torch.manual_seed(0)
    whole = torch.randn(2, 1, 4, 8), *torch.randn(2, 4, 8, 2, 8)
    options = {"mask": masks.padded(k_lens=[11, 3]), "page_table": [[2, 0], [3, -1]]}
    out = spanattn.attention(*(distribute_tensor(tensor, mesh(), [BATCH, HEADS]) for tensor in whole), **options)
    torch.testing.assert_close(out.full_tensor(), spanattn.attention(*whole, **options))


def test_a_paged_cache(world):
    world.run(decode)


def refuse():
    plain = torch.randn(4, 8, 4, 8)
    q, by_tokens = (distribute_tensor(plain, mesh(), [BATCH, second]) for second in (HEADS, Shard(1)))
    for inputs, options, message in [
        ((q, by_tokens, q), {}, "k is a DTensor that is sharded by tokens"),
        ((plain, q, q), {}, "all three must be"),
        ((q, q, q), {"dropout_p": 0.1}, "dropout on DTensors"),
        ((q, q, q), {"mask": masks.padded([8, 3])}, "not one rank's shard"),
        ((q, q, q), {"sinks": torch.zeros(2)}, "not one rank's shard"),
    ]:
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
            spanattn.attention(*inputs, **options)


def test_what_could_be_misread_is_refused(world):
    world.run(refuse)
