"""`masks.documents`."""

import pytest
import torch

import reference
import spanattn
from spanattn import masks


def plain(ids):
    number = torch.stack([row.unique_consecutive(return_inverse=True)[1] for row in torch.atleast_2d(ids.cpu())])
    return (number[:, :, None] == number[:, None])[:, None]


def ids_of(*rows):
    """Every other document has the same id."""
    return torch.stack(
        [(torch.arange(len(lengths)) % 2 - 1).repeat_interleave(torch.tensor(lengths)) for lengths in rows]
    )


IDS = ids_of([130, 1, 1, 256, 12], [400], [7, 8, 9, 376])


@pytest.mark.parametrize("is_causal", [False, True])
def test_each_row_has_its_own(target, is_causal):
    mask, visible = masks.documents(IDS.to(target.device)), plain(IDS)
    if is_causal:
        mask, visible = mask & masks.causal(), visible & reference.causal(400, 400)
    target.check(*target.inputs(3, 400, 400, key_heads=1), mask, visible)


def test_with_lengths_and_other_documents(target):
    lengths, others = [400, 200, 0], ids_of([200, 200])[0]
    mask = (masks.documents(IDS) | masks.documents(others.tolist())) & masks.padded(lengths)
    inside = reference.padded(lengths, lengths, 400, 400)
    target.check(*target.inputs(3, 400, 400), mask, (plain(IDS) | plain(others)) & inside, inside=inside)


def test_ids_in_any_form(target):
    q, k, v = target.inputs(3, 400, 400)
    ids = IDS.to(target.device)
    expected = target.attention(q, k, v, masks.documents(ids))
    for form in (ids.int(), ids.to(torch.int8), ids.T.contiguous().T, ids << 40, IDS, IDS.tolist(), IDS.numpy()):
        assert torch.equal(target.attention(q, k, v, masks.documents(form)), expected)


def test_ids_are_read_at_every_call(target):
    q, k, v = target.inputs(3, 400, 400)
    mask = masks.documents(ids := torch.zeros_like(IDS, device=target.device))
    target.attention(q, k, v, mask)
    ids.copy_(IDS)
    target.check(q, k, v, mask, plain(IDS))


def test_long_rows_and_chunks(native):
    """The planner scans a row in rounds, from either end."""
    lengths = torch.tensor([1, 4094, 1, 1, 4500, 3, 700])
    ids, tokens = ids_of(lengths.tolist()).to(native.device), int(lengths.sum())
    q = torch.zeros(1, tokens, 1, 8, device=native.device, dtype=native.dtype)
    keys, mask = q.split([4100, tokens - 4100], 1), masks.documents(ids)
    for _, lse in (
        native.attention(q, q, q, mask, return_lse=True),
        spanattn.chunked_attention(q, keys, keys, mask, return_lse=True, backend=native.backend),
    ):
        assert torch.equal(lse.flatten().exp().round().long().cpu(), lengths.repeat_interleave(lengths))


def test_hidden_tiles_are_skipped():
    q, offsets = torch.zeros(1, 2048, 1, 8), list(range(0, 2049, 512))
    explained = [
        spanattn.explain(q, q, q, mask) for mask in (masks.documents(ids_of([512] * 4)), masks.packed(offsets))
    ]
    assert len({(own.full_tiles, own.partial_tiles, own.skipped_tiles) for own in explained}) == 1


@pytest.mark.gpu
def test_on_a_gpu_it_never_waits_and_replays():
    q, ids = torch.randn(3, 400, 2, 64, device="cuda", dtype=torch.bfloat16), torch.zeros_like(IDS, device="cuda")
    spanattn.attention(q, q, q, masks.documents(ids))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = spanattn.attention(q, q, q, masks.documents(ids))
    ids.copy_(IDS)
    graph.replay()
    assert torch.equal(out, spanattn.attention(q, q, q, masks.documents(IDS)))


def test_bad_ids():
    q = torch.randn(2, 8, 1, 8)
    with pytest.raises(TypeError, match=r"ids is torch\.float32"):
        masks.documents(torch.zeros(8))
    with pytest.raises(ValueError, match=r"ids has shape \[1, 2, 8\]"):
        masks.documents(torch.zeros(1, 2, 8, dtype=torch.long))
    for shape, keys in (((3, 8), q), ((2, 7), q), ((2, 8), q[:, :7])):
        with pytest.raises(ValueError, match=r"ids has shape .* batch of 2 with 8 queries"):
            spanattn.attention(q, keys, keys, masks.documents(torch.zeros(shape, dtype=torch.long)))
