import math
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import reference
from checks import Expected, Results, assert_l2_close
from spanattn.compat import lightx2v
from spanattn.compat.lightx2v import RingComm, ring_attn_sub, update_out_and_lse
from surfaces import CPU, CU_K, CU_Q, check, everywhere, on_each_device, packed_cells

CONTEXT = {"block_idx": 3, "scheduler": object(), "grid_sizes": None, "model_cls": "wan2.1"}


def unflattened(function):
    def call(q, k, v):
        out = function(q=q, k=k, v=v)
        assert out.shape == (q.shape[:-2].numel(), q.shape[-2] * v.shape[-1])
        return out.view(*q.shape[:-1], -1)

    return call


@everywhere
@pytest.mark.parametrize("batch", [None, 1])
def test_the_old_switch_honours_boundaries(place, batch):
    lengths = {"cu_seqlens_q": torch.tensor(CU_Q), "cu_seqlens_kv": place.integers(CU_K), "max_seqlen_q": 130}
    call = unflattened(partial(lightx2v.attention, **lengths, model_cls="hunyuan"))
    check(call, *place.inputs(batch, CU_Q[-1], CU_K[-1]), packed_cells())


@everywhere
@pytest.mark.parametrize("offsets", ["none", "host", "list"])
def test_dense_batches(place, offsets):
    convert = {"none": lambda _: None, "host": torch.tensor, "list": list}[offsets]
    lengths = {"cu_seqlens_q": convert([0, 90, 180]), "cu_seqlens_kv": convert([0, 150, 300])}
    call = partial(lightx2v.DenseAttnWeight().apply, **lengths, causal=True, softmax_scale=0.2, **CONTEXT)
    check(unflattened(call), *place.inputs(2, 90, 150), reference.causal(90, 150), scale=0.2)


def test_the_sdpa_back_end_s_mask():
    visible = torch.rand(20, 30) < 0.5
    check(unflattened(partial(lightx2v.attention, "torch_sdpa", attn_mask=visible)), *CPU.inputs(1, 20, 30), visible)


@everywhere
def test_apply_with_lse(place):
    def call(q, k, v):
        out, lse = lightx2v.DenseAttnWeight().apply_with_lse(q, k, v, 0.2)
        assert out.shape == (90, 4 * 64)
        return out.view(q.shape), lse

    check(call, *place.inputs(None, 90, 150), scale=0.2)


@everywhere
def test_neighborhoods_are_kept_apart_by_every_setting(place):
    tokens = 1500
    q, k, v = place.inputs(None, tokens, tokens, 1, 1, 32)
    original, current = lightx2v.OriginalNbhdAttnWeight(), lightx2v.NbhdAttnWeight()
    cases = [
        (original, {"attnmap_frame_num": 3}, reference.original_neighborhood(tokens, 3)),
        (original, {"attnmap_frame_num": 4}, reference.original_neighborhood(tokens, 4)),
        (current, {"attnmap_frame_num": 3}, reference.current_neighborhood(tokens, 3, [1.0, 0.5, 0.056])),
        (current, {"coefficient": [0.3]}, reference.current_neighborhood(tokens, 3, [0.3])),
        (current, {"min_width": 2.0}, reference.current_neighborhood(tokens, 3, [0.3], 2.0)),
    ]
    assert len({str(keep.tolist()) for *_, keep in cases}) == len(cases)
    whole = torch.tensor([0, tokens])
    for backend, settings, keep in cases:
        vars(backend).update(settings)
        call = unflattened(partial(backend.apply, cu_seqlens_q=whole, cu_seqlens_kv=whole, **CONTEXT))
        visible = reference.blocks(keep, 128, 128, tokens, tokens)
        assert_l2_close(call(q, k, v), reference.attention(q.double(), k.double(), v.double(), visible)[0], q.dtype)
    visible = visible & reference.packed([0, 1400], [0, 1400], tokens, tokens)
    check(unflattened(partial(backend.apply, cu_seqlens_q=[0, 1400], cu_seqlens_kv=[0, 1400])), q, k, v, visible)


@everywhere
@pytest.mark.parametrize(("sizes", "dtype"), [((128, 128), torch.int8), ((64, 128), torch.float32)])
def test_the_sparse_operator(place, sizes, dtype):
    operator = lightx2v.SparseOperator({"q_block_size": sizes[0]})
    assert (operator.q_block_size, operator.k_block_size) == sizes
    keep = torch.rand(1, 4, -(-300 // sizes[0]), 3) < 0.5
    call = unflattened(partial(operator, mask=keep.to(place.device, dtype), cu_seqlens_q=None, **CONTEXT))
    check(call, *place.inputs(None, 300, 300), reference.blocks(keep, *sizes, 300, 300))


@on_each_device
def test_padded_batches(device):
    place, lengths = CPU._replace(device=device, dtype=torch.float16), ([120, 70], [100, 150])
    inside, visible = (reference.padded(*lengths, 120, 150, r) for r in (reference.everything, reference.window(40, 0)))

    def call(*qkv):
        return lightx2v.PaddedAttnWeight().apply(*qkv, *map(torch.tensor, lengths), 0.0, 0.2, True, (40, -1), True)

    check(call, *place.inputs(2, 120, 150, value_size=32), visible, inside=inside, scale=0.2)


def test_the_padded_wrapper_s_casts_and_second_form():
    q, k, v = CPU.inputs(2, 20, 30)
    apply, half = lightx2v.PaddedAttnWeight().apply, [tensor.bfloat16() for tensor in (q, k, v)]
    expected = apply(*half)
    torch.testing.assert_close(apply(q, k, v), expected.float(), rtol=0, atol=0)
    torch.testing.assert_close(apply(half[0], half[1].half(), v), expected)
    as_dense = apply(*half, cu_seqlens_q=torch.tensor([0, 20, 40]), cu_seqlens_kv=torch.tensor([0, 30, 60]), **CONTEXT)
    assert torch.equal(as_dense, expected.view(40, -1))
    torch.testing.assert_close(apply(*(tensor[0] for tensor in half)), expected[0].flatten(1))


def ring(q, shards):
    out = lse = None
    for k, v, causal in shards:
        block_out, block_lse = ring_attn_sub(q, k, v, causal=causal)
        assert block_out.dtype == q.dtype
        out, lse = update_out_and_lse(out, lse, block_out, block_lse)
    assert out.dtype == lse.dtype == torch.float32
    return out.to(q.dtype), lse.squeeze(3)


@everywhere
def test_uneven_empty_and_keyless_shards(place):
    sizes = [30, 0, 100, 70]

    def call(q, k, v):
        return ring(q, [(*shard, True) for shard in zip(k.split(sizes, 1), v.split(sizes, 1), strict=True)])

    check(call, *place.inputs(2, 120, 200), torch.cat([reference.causal(120, size) for size in sizes], 1))


@pytest.mark.parametrize("nothing", [-math.inf, math.inf])
def test_updating_a_slice_and_merging_nothing(nothing):
    q, k, v = CPU.inputs(2, 20, 30)
    empty, later = (torch.zeros_like(q), torch.full((2, 4, 20), nothing)), (slice(None), slice(12, None))
    with pytest.raises(RuntimeError, match="slice_"):
        update_out_and_lse(None, None, *empty, later)
    out, lse = update_out_and_lse(*update_out_and_lse(None, None, *empty), *empty)
    assert not out.any()
    assert (lse == -math.inf).all()
    out, lse = update_out_and_lse(out, lse, *ring_attn_sub(q, k[:, :10], v[:, :10]))
    assert update_out_and_lse(out, lse, *ring_attn_sub(q[later], k[:, 10:], v[:, 10:]), later)[0] is out
    out, lse = update_out_and_lse(out, lse, *empty)
    visible = reference.spans([[0, 20], [12, 20]], [[0, 10], [10, 30]], None, 20, 30)
    Expected(q, k, v, visible).assert_matches(Results(out, lse.squeeze(3)))


def run_rank(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    groups = [None, dist.new_group([0, 2]), dist.new_group([1])]
    torch.manual_seed(0)
    q, k, v = CPU.inputs(2, 60, 60)
    for group in (None, groups[2 if rank == 1 else 1]):
        comm = RingComm(group)
        own_q, *held = (tensor.chunk(comm.world_size, 1)[comm.rank] for tensor in (q, k, v))
        shards = []
        for _ in range(comm.world_size):
            shards.append((*held, False))
            held = [comm.send_recv(held[0]), comm.enqueue_send_recv(held[1], torch.empty(held[1].shape))]
            with pytest.raises(RuntimeError, match="before commit"):
                comm.wait()
            comm.commit()
            with pytest.raises(RuntimeError, match="before wait"):
                comm.commit()
            comm.wait()
        assert torch.equal(shards[-1][0], k.chunk(comm.world_size, 1)[(comm.rank + 1) % comm.world_size])
        Expected(own_q, k, v).assert_matches(Results(*ring(own_q, shards)))
    dist.destroy_process_group()


def test_rings_of_three_two_and_one_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=3)


def test_rings_name_a_missing_process_group():
    q = torch.zeros(4, 2, 8)
    for call in (RingComm, partial(lightx2v.RingAttnWeight().apply_new, q, q, q)):
        with pytest.raises(RuntimeError, match="call init_process_group first"):
            call()


@pytest.fixture
def registries(monkeypatch):
    """LightX2V is not published as a package, so dictionaries stand in for its registries."""
    registries = SimpleNamespace(ATTN_WEIGHT_REGISTER={}, SPARSE_OPERATOR_REGISTER={})
    monkeypatch.setitem(sys.modules, "lightx2v.utils.registry_factory", registries)
    for backend in (lightx2v.NbhdAttnWeight, lightx2v.OriginalNbhdAttnWeight, lightx2v.RadialAttnWeight):
        monkeypatch.setattr(backend, "_model_config", None)
    return registries


def assert_frames(backend, frames, coefficient=(1.0, 0.5, 0.056), tokens=1344, **keywords):
    q, k, v = CPU.inputs(None, tokens, tokens, 1, 1, 8)
    if coefficient is None:
        keep = reference.original_neighborhood(tokens, frames)
    else:
        keep = reference.current_neighborhood(tokens, frames, list(coefficient[:frames]))
    expected = reference.attention(q.double(), k.double(), v.double(), reference.blocks(keep, 128, 128, tokens, tokens))
    assert_l2_close(backend.apply(q, k, v, **keywords), expected[0].flatten(1), q.dtype)


WAN = {"target_video_length": 81, "vae_stride": [4, 8, 8], "patch_size": [1, 2, 2]}


@pytest.mark.parametrize("form", [tuple, torch.tensor, lambda grid: torch.tensor([grid, grid]), lambda grid: [grid]])
def test_the_frames_are_the_call_s(registries, form):
    lightx2v.register(WAN)
    for grid in ((7, 12, 16), (3, 16, 28), (2, 24, 28)):
        assert_frames(lightx2v.NbhdAttnWeight(), grid[0], grid_sizes=form(grid))
    assert_frames(lightx2v.OriginalNbhdAttnWeight(), 3, None, grid_sizes=form((3, 16, 28)))


def test_the_frames_are_the_call_s_between_ranks_too(registries):
    lightx2v.register(WAN)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def apply(*qkv, **keywords):
        module = lightx2v.NbhdAttnWeight()
        return lightx2v.UlyssesAttnWeight().apply_new(*qkv, attention_module=module, attention_kwargs=keywords)[0]

    try:
        assert_frames(SimpleNamespace(apply=apply), 3, grid_sizes=(3, 16, 28))
    finally:
        dist.destroy_process_group()


def test_without_a_grid_the_frames_follow_the_config_and_tensors_as_they_are_now(registries):
    config, backend = {"vae_stride": [4, 8, 8], "patch_size": 2}, lightx2v.NbhdAttnWeight()
    lightx2v.register(config)
    assert_frames(backend, 3, grid_sizes=(3, 16, 28))
    with pytest.raises(ValueError, match="no grid_sizes"):
        assert_frames(backend, 3)
    for changes, frames in (({"target_video_length": 9}, 3), ({"target_video_length": 29, "patch_size_t": 2}, 4)):
        config.update(changes)
        assert_frames(backend, frames)
    backend.attnmap_frame_num = torch.tensor(3)
    assert_frames(backend, 3)
    backend.attnmap_frame_num.fill_(7)
    assert_frames(backend, 7)


def test_the_settings_are_the_call_s_without_any_registering():
    scheduler = SimpleNamespace(config={**WAN, "target_video_length": 9, "nbhd_attn_setting": {"coefficient": [0.2]}})
    assert_frames(lightx2v.NbhdAttnWeight(), 7, [0.2], scheduler=scheduler, grid_sizes=(7, 12, 16))
    assert_frames(lightx2v.NbhdAttnWeight(), 3, [0.2], scheduler=scheduler)
    scheduler.config["nbhd_attn_setting"] = {"width": 2}
    with pytest.raises(ValueError, match=r"nbhd_attn_setting holds \['width'\]"):
        assert_frames(lightx2v.NbhdAttnWeight(), 3, scheduler=scheduler)


def test_radial():
    visible = reference.blocks(reference.radial(1536, 4), 128, 128, 1536, 1536)
    assert not visible.all()
    call = unflattened(partial(lightx2v.RadialAttnWeight().apply, grid_sizes=(4, 16, 24)))
    check(call, *CPU.inputs(None, 1536, 1536, 1, 1, 8), visible)


@everywhere
def test_dynamic_sparse_attention_takes_our_operator(place, registries):
    class Upstream:
        sparsity_ratio, operator = 0.8, "triton"

        def __init__(self, config=None):
            self.apply_func = "upstream's"

    registries.ATTN_WEIGHT_REGISTER["dynamic_sparse_attn"] = Upstream
    lightx2v.register()
    dynamic = registries.ATTN_WEIGHT_REGISTER["dynamic_sparse_attn"]
    lightx2v.register()
    assert registries.ATTN_WEIGHT_REGISTER["dynamic_sparse_attn"] is dynamic
    assert dynamic().apply_func == "upstream's"
    dynamic.operator = "spanattn"
    q, k, v = place.inputs(None, 1300, 1300, 2, 1)
    for module, keep in ((dynamic(), 0.19), (dynamic({"sparsity_ratio": 0.5}), 0.5)):
        visible = reference.video_cells("top_blocks", {"keep": keep}, (1, 1, 1300), q[None], k[None])
        check(unflattened(partial(module.apply_func, **CONTEXT)), q, k, v, visible)
    with pytest.raises(ValueError, match="sparsity_ratio is 1"):
        dynamic(config={"sparsity_ratio": 1})


def test_one_sided_lengths_keep_their_meaning():
    q, k, v = CPU._replace(dtype=torch.float16).inputs(2, 16, 16)
    visible = reference.padded([16, 16], [10, 16], 16, 16, reference.causal)
    check(partial(lightx2v.PaddedAttnWeight().apply, k_lens=[10, 16], causal=True), q, k, v, visible)


def test_registering(registries):
    video = {"target_video_length": 17, "vae_stride": [4, 8, 8], "patch_size": [1, 2, 2]}
    lightx2v.register({**video, "nbhd_attn_setting": {"coefficient": [0.5]}})

    assert registries.SPARSE_OPERATOR_REGISTER["spanattn_operator"]({}).q_block_size == 128
    built = {name: backend() for name, backend in registries.ATTN_WEIGHT_REGISTER.items()}
    names = [f"spanattn{end}" for end in ("", "_nbhd", "_nbhd_original", "_radial", "_padded", "_ring", "_ulysses")]
    precisions = dict.fromkeys(names, "full") | {f"{name}_8bit": "8bit" for name in names}
    assert {name: backend.precision for name, backend in built.items()} == precisions
    assert registries.SPARSE_OPERATOR_REGISTER["spanattn_operator_8bit"]({}).precision == "8bit"
    assert_frames(built["spanattn_nbhd_8bit"], 5, [0.5])
    assert_frames(built["spanattn_nbhd"], 5, [0.5])
    assert_frames(built["spanattn_nbhd_original"], 5, None)
    for backend in built.values():
        backend.set_config(video)
        backend.load({})
        backend.to_cuda(non_blocking=True)
        assert (backend.config, backend.state_dict(), backend.load_state_dict({}, 0)) == (video, {}, {})


def test_bad_input():
    q, k, v = CPU.inputs(None, 20, 300)
    with pytest.raises(NotImplementedError, match="attention_type is 'other'"):
        lightx2v.attention("other", q, k, v)
    with pytest.raises(ValueError, match="cu_seqlens_kv"):
        lightx2v.attention("flash_attn3", q, k, v, torch.tensor([0, 5, 20]))
    with pytest.raises(ValueError, match="attnmap_frame_num is not set"):
        lightx2v.NbhdAttnWeight().apply(k, k, v)
    for grid in (3, (3, 100), [(3, 10, 10), (1, 10, 30)]):
        with pytest.raises(ValueError, match="grid_sizes is"):
            lightx2v.NbhdAttnWeight().apply(k, k, v, grid_sizes=grid)
    with pytest.raises(ValueError, match="frames"):
        lightx2v.OriginalNbhdAttnWeight().apply(q, q, q)
    with pytest.raises(ValueError, match="300"):
        lightx2v.OriginalNbhdAttnWeight().apply(k, k[:290], v[:290])
    with pytest.raises(ValueError, match="block_lse has shape"):
        update_out_and_lse(None, None, q[None], q[None, ..., 0])
    with pytest.raises(ValueError, match="operator_setting holds"):
        lightx2v.SparseOperator({"block": 64})
