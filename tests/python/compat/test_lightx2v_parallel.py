"""LightX2V's ring and Ulysses, on three processes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reference
from checks import assert_identical, assert_l2_close
from parallel_cases import inputs
from spanattn.compat import lightx2v
from spanattn.compat.lightx2v._parallel import _context
from spanattn.distributed import ContextParallel
from worlds import World


@pytest.fixture(scope="module")
def world():
    world = World(3)
    yield world
    world.close()


def sequence_parallel(backend, tensors, text, aux_first, module, keywords, has_text_queries=True):
    """The video's `out` on this rank, and the text's."""
    video = [t[text:] if aux_first else t[: len(t) - text] for t in tensors]
    aux = [t[:text] if aux_first else t[-text:] for t in tensors] if text else [None] * 3
    own = [tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in video]
    return backend().apply_new(
        *own,
        aux[0] if has_text_queries else None,
        *aux[1:],
        attention_module=module,
        seq_p_group=dist.group.WORLD,
        aux_first=aux_first,
        attention_kwargs={**keywords, "block_idx": 3},
    )


@pytest.mark.parametrize("backend", [lightx2v.RingAttnWeight, lightx2v.UlyssesAttnWeight])
@pytest.mark.parametrize(("text", "aux_first"), [(0, False), (21, False), (21, True)])
@pytest.mark.parametrize("kind", ["dense", "causal", "neighborhood"])
def test_separate_text(world, backend, text, aux_first, kind):
    tokens, module, keywords, visible = 1200 + text, lightx2v.DenseAttnWeight(), {}, None
    if kind == "causal":
        keywords, visible = {"causal": True, "softmax_scale": 0.1}, reference.causal(tokens, tokens)
    if kind == "neighborhood":
        module = lightx2v.OriginalNbhdAttnWeight()
        module.attnmap_frame_num = 3
        visible = reference.blocks(reference.original_neighborhood(tokens, 3), 128, 128, tokens, tokens)
    q, k, v, *_ = inputs(None, tokens, (2, 2))
    exact = reference.attention(q.double(), k.double(), v.double(), visible, scale=keywords.get("softmax_scale"))[0]
    videos, texts = zip(
        *world.run(sequence_parallel, backend, (q, k, v), text, aux_first, module, keywords), strict=True
    )
    for own_text in texts:
        assert (own_text is None) == (text == 0)
        pieces = [own_text, *videos] if aux_first else [*videos, own_text]
        assert_l2_close(torch.cat([piece for piece in pieces if piece is not None]), exact.flatten(1), torch.float32)


def test_text_that_has_only_keys(world):
    q, k, v, *_ = inputs(None, 130)
    answers = world.run(sequence_parallel, lightx2v.RingAttnWeight, (q, k, v), 10, False, None, {}, False)
    assert [text for _, text in answers] == [None] * 3
    exact, _ = reference.attention(q[:120].double(), k.double(), v.double())
    assert_l2_close(torch.cat([video for video, _ in answers]), exact.flatten(1), torch.float32)


def compiled_steps(backend, tensors, module, keywords):
    """The outputs of three steps, and how many contexts they built."""
    compiled, outs = torch.compile(sequence_parallel, backend="aot_eager"), []
    _context.cache_clear()
    for _ in range(3):
        outs.append(compiled(backend, tensors, 0, False, module, keywords)[0])
    return outs, _context.cache_info().misses


@pytest.mark.parametrize(
    ("backend", "module", "keywords"),
    [
        (lightx2v.RingAttnWeight, None, {"causal": True}),
        (lightx2v.UlyssesAttnWeight, lightx2v.NbhdAttnWeight(), {"grid_sizes": (3, 20, 20)}),
    ],
)
def test_a_compiled_model_builds_its_context_once(world, backend, module, keywords):
    tensors = inputs(None, 1200, (2, 2))[:3]
    eager = world.run(sequence_parallel, backend, tensors, 0, False, module, keywords)
    compiled = world.run(compiled_steps, backend, tensors, module, keywords)
    for (expected, _), (outs, contexts) in zip(eager, compiled, strict=True):
        assert contexts == 1
        assert_identical(outs, [expected] * 3)


def test_it_refuses_what_it_would_otherwise_ignore():
    q = torch.randn(4, 2, 8)
    backend = lightx2v.RingAttnWeight()
    with pytest.raises(ValueError, match="quant_scheme is 'int3'"):
        backend.apply_new(q, q, q, quant_scheme="int3")
    with pytest.raises(ValueError, match="attention_module is a object"):
        backend.apply_new(q, q, q, attention_module=object())
    with pytest.raises(ValueError, match="attn_mask"):
        backend.apply_new(q, q, q, attention_kwargs={"attn_mask": q})
    with pytest.raises(ValueError, match="aux_k and aux_v"):
        backend.apply_new(q, q, q, q)


def joined(backend, tensors, text, img_first, q_only_img=False, padding=0):
    """The video's `out` on this rank, and the text's."""
    video = len(tensors[0]) - text
    own = torch.arange(video).chunk(dist.get_world_size())[dist.get_rank()] + (0 if img_first else text)
    shared = torch.arange(text) + (video if img_first else 0)
    held = torch.cat([own, shared] if img_first else [shared, own])
    q, k, v = (t[None, tokens] for t, tokens in zip(tensors, (own if q_only_img else held, held, held), strict=True))
    offsets = torch.tensor([0, len(held) - padding, len(held)] if padding else [0, len(held)])
    first = torch.tensor(len(own) if img_first else text)
    keywords = {"img_first": img_first, "q_only_img": q_only_img, "seq_p_a2a_backend": "torch", "block_idx": 0}
    out = backend().apply(q, k, v, first, offsets, lightx2v.DenseAttnWeight(), dist.group.WORLD, **keywords)
    return own if q_only_img else held, out


@pytest.mark.parametrize("backend", [lightx2v.RingAttnWeight, lightx2v.UlyssesAttnWeight])
@pytest.mark.parametrize(
    ("text", "img_first", "q_only_img", "padding"),
    [
        (0, True, False, 0),
        (21, True, False, 0),
        (21, False, False, 0),
        (21, False, True, 0),
        (21, True, True, 0),
        (21, True, False, 8),
    ],
)
def test_joined_text(world, backend, text, img_first, q_only_img, padding):
    tokens = 300 + text
    q, k, v, *_ = inputs(None, tokens)
    offsets = [0, tokens - padding, tokens]
    exact = reference.attention(q.double(), k.double(), v.double(), reference.packed(offsets, offsets, tokens, tokens))
    for held, out in world.run(joined, backend, (q, k, v), text, img_first, q_only_img, padding):
        assert_l2_close(out, exact[0][held].flatten(1), torch.float32)


def precision_under(keywords):
    q = torch.randn(4, 2, 8)
    with mock.patch.object(ContextParallel, "attention", return_value=q) as attention:
        lightx2v.UlyssesAttnWeight().apply(q, q, q, 4, None, **keywords)
    return attention.call_args.kwargs["precision"]


def test_lossy_transport_allows_eight_bits(world):
    assert world.run(precision_under, {}) == ["full"] * 3
    for keywords in ({"use_fp8_comm": True}, {"use_fp4_comm": True}, {"seq_p_quant_scheme": "fp4"}):
        assert world.run(precision_under, keywords) == ["8bit"] * 3


def test_bad_joined_input():
    q, apply = torch.randn(4, 2, 8), lightx2v.RingAttnWeight().apply
    with pytest.raises(ValueError, match="slice_qkv_len is 5"):
        apply(q, q, q, 5, None)
    with pytest.raises(ValueError, match=r"cu_seqlens_qkv is \[0, 1, 4\]"):
        apply(q, q, q, 2, [0, 1, 4])
    with pytest.raises(ValueError, match="the batch has 2 rows"):
        apply(*[q.expand(2, -1, -1, -1)] * 3, 4, None)
