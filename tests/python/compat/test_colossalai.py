import importlib
from functools import partial

import pytest
import torch

import reference
import spanattn
from spanattn.compat import colossalai as ours
from spanattn.compat.colossalai import AttnMaskType, ColoAttention, invert_mask
from surfaces import CPU, check, everywhere, heads_first, on_each_device

LOADERS = [getattr(ours, name) for name in ours.__all__ if name.endswith("Loader")]
KINDS = ["none", "left-padded", "right-padded-causal", "causal", "custom"]
S = 256


def upstream_case(kind, dtype, device, attention=ColoAttention):
    """The keywords of one of the five kinds in upstream's test, and which queries are valid."""
    valid = torch.ones(2, S, dtype=torch.int64, device=device)
    if kind == "custom":
        visible = torch.ones(2, S, S, dtype=dtype, device=device)
        visible[0, : S // 2, S // 2 :] = visible[0, S // 2 :, : S // 2] = visible[1, :, S // 4 :] = 0
        return {"attention_mask": invert_mask(visible)[:, None]}, valid
    if "padded" in kind:
        valid[0, slice(S // 4) if "left" in kind else slice(S // 2, S)] = 0
    padding = valid if "padded" in kind else None
    return attention.prepare_attn_kwargs((2, 1, S, S), dtype, device, padding, is_causal="causal" in kind), valid


def visible_cells(q_valid, k_valid, rule):
    """The rule over each row's valid tokens, wherever they lie."""
    cells = torch.zeros(len(q_valid), 1, q_valid.shape[1], k_valid.shape[1], dtype=torch.bool)
    for row, queries, keys in zip(cells[:, 0], q_valid.bool().cpu(), k_valid.bool().cpu(), strict=True):
        row[queries[:, None] & keys] = rule(int(queries.sum()), int(keys.sum())).flatten()
    return cells


def check_upstream_case(place, attention, kind):
    keywords, valid = upstream_case(kind, place.dtype, place.device, attention)
    visible = (keywords["attention_mask"] == 0) & valid.bool()[:, None, :, None] if keywords else None
    check(heads_first(partial(attention.attention, **keywords)), *place.inputs(2, S, S, 2, 2, 32), visible)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_upstream_grid(device, dtype, kind):
    keywords, valid = upstream_case(kind, dtype, device)
    leaves = [torch.rand(2, 8, S, 32, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]
    q, k, v = leaves
    scores = q @ k.mT / 32**0.5 + keywords.get("attention_mask", 0)
    expected = (scores.softmax(3, dtype=torch.float32).to(dtype) @ v) * valid[:, None, :, None]
    got = ColoAttention.attention(q, k, v, **keywords)
    tolerances = {"atol": 5e-4, "rtol": 2e-3} if dtype == torch.float16 else {}
    torch.testing.assert_close(got, expected, **tolerances)
    torch.testing.assert_close(*(torch.autograd.grad(out.mean(), leaves) for out in (got, expected)), **tolerances)


@everywhere
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_of_unit_scale(place, kind):
    check_upstream_case(place, ColoAttention, kind)


@everywhere
@pytest.mark.parametrize("rule", [reference.everything, reference.causal], ids=["full", "causal"])
@pytest.mark.parametrize("keys", [None, 170], ids=["self", "cross"])
def test_left_padding_holes_and_an_empty_row(place, rule, keys):
    q_valid = torch.rand(3, 120) < 0.8
    q_valid[0, :30] = q_valid[2] = False
    k_valid = None if keys is None else torch.rand(3, keys) < 0.8
    shape = (3, 1, 120, keys or 120)
    keywords = ColoAttention.prepare_attn_kwargs(
        shape, place.dtype, place.device, q_valid.int(), k_valid, is_causal=rule is reference.causal
    )
    k_valid = q_valid if k_valid is None else k_valid
    inside, visible = (visible_cells(q_valid, k_valid, each) for each in (reference.everything, rule))
    call = heads_first(partial(ColoAttention.attention, scale=0.2, **keywords))
    check(call, *place.inputs(3, *shape[2:]), visible, inside=inside, scale=0.2)


@on_each_device
@pytest.mark.parametrize("loader", LOADERS)
def test_every_listed_kernel_runs(device, loader):
    """The list is for the GPU where there is one; its first entry serves any device."""
    extensions = [kind() for kind in loader.REGISTRY]
    usable = {f"spanattn_{backend.name}" for backend in spanattn.backends() if backend.usable}
    assert {extension.name for extension in extensions} - usable == {"spanattn"}
    assert len(extensions) > 1
    place = CPU._replace(device=device, dtype=loader.dtype)
    keywords, valid = upstream_case("custom" if loader.takes_dense_masks else "left-padded", place.dtype, device)
    visible = (keywords["attention_mask"] == 0) & valid.bool()[:, None, :, None]
    keywords.pop("attention_mask_type", None)
    for extension in extensions if (device == "cuda") == torch.cuda.is_available() else extensions[:1]:
        assert extension.is_available()
        kernel = partial(loader().load(extension.name), **keywords)
        check(heads_first(kernel), *place.inputs(2, S, S, 2, 2, 32), visible)


def test_loaders_choose_by_priority_or_name(monkeypatch):
    loader = ours.FlashAttentionLoader
    monkeypatch.setattr(loader, "REGISTRY", list(loader.REGISTRY))
    assert loader().load() is loader().load("spanattn")
    loader.register_extension(
        type("Mine", (loader.REGISTRY[0],), {"name": "mine", "priority": 99, "load": lambda _: len})
    )
    assert loader().load() is len
    assert ours.FlashAttentionDaoLoader().load() is not len
    with pytest.raises(ValueError, match="ext_name is 'other'"):
        loader().load("other")


def test_the_flag_outranks_the_dense_mask():
    keywords = ColoAttention.prepare_attn_kwargs((2, 1, 20, 50), torch.float32, "cpu", is_causal=True)
    check(heads_first(partial(ColoAttention.attention, **keywords)), *CPU.inputs(2, 20, 50), reference.causal(20, 50))


def test_what_upstream_cannot_prepare():
    prepare = partial(ColoAttention.prepare_attn_kwargs, dtype=torch.float32, device="cpu")
    assert prepare((2, 1, 4, 4)) == prepare((2, 1, 4, 4), q_padding_mask=torch.ones(2, 4)) == {}

    k_valid = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 1]])
    for keywords in ({"q_padding_mask": torch.ones(2, 1), "is_causal": True}, {}):
        one_query = prepare((2, 1, 1, 4), kv_padding_mask=k_valid, **keywords)
        check(
            heads_first(partial(ColoAttention.attention, **one_query)),
            *CPU.inputs(2, 1, 4),
            k_valid.bool()[:, None, None],
        )

    huge = prepare((1, 1, 60000, 60000), q_padding_mask=torch.arange(60000)[None] < 5)
    assert (huge["attention_mask_type"], huge["attention_mask"].numel()) == (AttnMaskType.PADDED, 0)
    q = torch.randn(1, 1, 60000, 4)
    out = ColoAttention.attention(q, q, q, **huge)
    torch.testing.assert_close(out[:, :, :5], ColoAttention.attention(*[q[:, :, :5]] * 3))
    assert not out[:, :, 5:].any()


def test_bad_input():
    q = torch.zeros(1, 1, 4, 8)
    with pytest.raises(TypeError, match=r"attention_mask is torch\.bool"):
        ColoAttention.attention(q, q, q, torch.ones(4, 4, dtype=torch.bool))
    with pytest.raises(ValueError, match="PADDED and cu_seqlens_q is missing"):
        ColoAttention.attention(q, q, q, torch.zeros(4, 4), AttnMaskType.PADDED)
    with pytest.raises(ValueError, match="q_indices"):
        ColoAttention.attention(q, q, q, torch.zeros(4, 4), AttnMaskType.PADDED, torch.tensor([0, 4]))
    with pytest.raises(ValueError, match="kv_padding_mask has shape"):
        ColoAttention.prepare_attn_kwargs((1, 1, 4, 6), q.dtype, q.device, torch.zeros(1, 4))


@pytest.fixture
def real(monkeypatch):
    """ColossalAI's own attention module, whose loaders are put back afterwards."""
    loaders = importlib.import_module("colossalai.kernel.kernel_loader")
    for loader in (getattr(loaders, loader.__name__) for loader in LOADERS):
        monkeypatch.setattr(loader, "REGISTRY", list(loader.REGISTRY))
    return importlib.import_module("colossalai.shardformer.layer.attn")


@pytest.mark.filterwarnings("ignore:::colossalai")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_colossalai_picks_and_runs_our_kernel(real, dtype, kind):
    real.ColoAttention._kernel_dispatch_map = {dtype: {}}  # as if it had already chosen
    ours.register()
    ours.register()
    assert real.FlashAttentionLoader.REGISTRY.count(ours.FlashAttentionLoader.REGISTRY[0]) == 1
    check_upstream_case(CPU._replace(dtype=dtype), real.ColoAttention, kind)
    for size in (1, real.MEMORY_BOUND):
        assert real.ColoAttention._dispatch_kernel(dtype, real.AttnMaskType.CAUSAL, size) is LOADERS[0]().load()


@pytest.mark.filterwarnings("ignore:::colossalai")
@pytest.mark.parametrize("kind", KINDS[1:4])
def test_prepared_keywords_are_colossalai_s(real, kind):
    got, expected = (upstream_case(kind, torch.float16, "cpu", each)[0] for each in (ColoAttention, real.ColoAttention))
    assert got.pop("attention_mask_type").value == expected.pop("attention_mask_type").value
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
