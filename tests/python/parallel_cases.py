"""Masks for `ContextParallel` beside their plain forms, and a check of one call on all the ranks of a world."""

import torch
import torch.distributed as dist

import reference
import spanattn
from checks import Expected, Results, dirty_allocator, with_nan
from spanattn import masks
from spanattn.distributed import ContextParallel

TOKENS = 403  # no number of ranks from 2 to 12 divides it


def cases(tokens=TOKENS):
    """For each name the batch, the mask, the plain mask, and the plain mask of the sequences alone."""
    cu, lengths = [0, tokens // 13, tokens // 13, tokens // 2, tokens - 40, tokens - 9], [tokens - 30, tokens // 5]
    q_ranges, k_ranges = [[0, tokens // 2], [tokens // 3, tokens - 20]], [[tokens // 4, tokens], [0, tokens // 3]]
    keep = torch.rand(4, -(-tokens // 32), -(-tokens // 48), generator=torch.Generator().manual_seed(1)) < 0.3
    square, prefix = (tokens, tokens), ([[0, tokens]], [[0, 5]])
    token, head = torch.arange(tokens), torch.arange(4)[:, None, None]

    def stripes(b, h, i, j):
        return (i // 150 == j // 150) & ((i - j) % (2 + h) == 0)

    return {
        "function": (2, masks.from_function(stripes, *square, heads=4), stripes(0, head, token[:, None], token), None),
        "documents": (2, masks.documents(token // 90), token[:, None] // 90 == token // 90, None),
        "full": (2, None, None, None),
        "causal": (None, masks.causal(), reference.causal(*square), None),
        "window": (2, masks.window(20, 3), reference.window(20, 3)(*square), None),
        "window_and_prefix": (
            1,
            masks.window(20, 0) | masks.spans(*prefix),
            reference.window(20, 0)(*square) | reference.spans(*prefix, None, *square),
            None,
        ),
        "packed": (
            None,
            masks.packed(cu) & masks.causal(),
            reference.packed(cu, cu, *square, reference.causal),
            reference.packed(cu, cu, *square),
        ),
        "padded": (
            2,
            masks.padded(lengths, lengths) & masks.causal(),
            reference.padded(lengths, lengths, *square, reference.causal),
            reference.padded(lengths, lengths, *square),
        ),
        "spans": (
            1,
            masks.spans(q_ranges, k_ranges, [1, 0]),
            reference.spans(q_ranges, k_ranges, [1, 0], *square),
            None,
        ),
        "blocks": (1, masks.blocks(keep, (32, 48)), reference.blocks(keep, 32, 48, *square), None),
    }


CASES = cases()


def inputs(batch, tokens=TOKENS, heads=(4, 2), sizes=(32, 16), dtype=torch.float32):
    """q, k, v, dout and dlse."""
    lead = () if batch is None else (batch,)
    tails = ((heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1]), (heads[0], sizes[1]))
    return [*(torch.randn(*lead, tokens, *tail).to(dtype) for tail in tails), torch.randn(*lead, tokens, heads[0])]


def on_a_rank(tensors, mask, settings, options, device):
    """This rank's results, and its gradients of q, k, v and the sinks. Only rank 0's generator has a known state."""
    torch.manual_seed(dist.get_rank())
    q, k, v, dout, dlse = (tensor.to(device) for tensor in tensors)
    leaves = [tensor.requires_grad_() for tensor in (q, k, v, *(options[n] for n in options if n == "sinks"))]
    cp = ContextParallel(q.shape[-3], mask, **settings)
    local = [cp.shard(tensor) for tensor in (q, k, v)]
    dirty_allocator(*local, local[0].float())
    own_out, own_lse = cp.attention(*local, return_lse=True, **options)
    out, lse = cp.gather(own_out), cp.gather(own_lse, -2)
    torch.testing.assert_close(own_out, out.index_select(-3, cp.positions(device)), rtol=0, atol=0)
    gradients = torch.autograd.grad((out, lse), leaves, (dout.to(out.dtype), dlse.to(lse.dtype)))
    return [tensor.detach().cpu() for tensor in (out, lse, *gradients)]


def on_all_ranks(world, tensors, mask, settings, options=None, device="cpu"):
    """`out` and `lse`, which all ranks must share, and the gradients summed over the ranks."""
    outs, lses, *gradients = zip(*world.run(on_a_rank, tensors, mask, settings, options or {}, device), strict=True)
    assert all(torch.equal(result, results[0]) for results in (outs, lses) for result in results)
    return [outs[0], lses[0], *(sum(part.double() for part in parts) for parts in gradients)]


def check(world, case, settings, *, device="cpu", options=None, **shapes):
    batch, mask, visible, inside = case
    q, k, v, dout, dlse = inputs(batch, **shapes)
    expected = Expected(*(t.to(device) for t in (q, k, v)), visible, dout.to(device), dlse.to(device))
    if inside is not None:
        q, dout = (with_nan(tensor, ~inside.any(3)) for tensor in (q, dout))
        k, v = (with_nan(tensor, ~inside.any(2)) for tensor in (k, v))
    results = on_all_ranks(world, (q, k, v, dout, dlse), mask, settings, options, device)
    assert results[0].dtype == q.dtype
    expected.assert_matches(Results(*(tensor.to(device) for tensor in results)))


def check_options(world, case, settings, tolerance, *, device="cpu", **shapes):
    """Against one process in float64, with the same state of the generator as rank 0."""
    batch, mask, *_ = case
    tensors = inputs(batch, **shapes)
    heads = tensors[0].shape[-2]
    options = {"dropout_p": 0.25, "alibi_slopes": torch.rand(heads) / 50, "sinks": torch.randn(2, heads) + 3}
    options |= {"softcap": 5.0, "scale": 0.2}
    results = on_all_ranks(world, tensors, mask, settings, options, device)
    *leaves, dout, dlse = (tensor.to(device, torch.float64) for tensor in (options.pop("sinks"), *tensors))
    sinks, q, k, v = (tensor.requires_grad_() for tensor in leaves)
    torch.manual_seed(0)
    out, lse = spanattn.attention(q, k, v, mask, sinks=sinks, return_lse=True, backend="portable", **options)
    expected = (out, lse, *torch.autograd.grad((out, lse), (q, k, v, sinks), (dout, dlse)))
    for name, got, exact in zip(("out", "lse", "dq", "dk", "dv", "dsinks"), results, expected, strict=True):
        got, exact = (tensor.detach().cpu().double().nan_to_num(torch.nan, neginf=-9) for tensor in (got, exact))
        assert (got - exact).norm() <= tolerance * exact.norm(), name
