"""What a model's mask, positions and offsets mean: which tokens see each other."""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    ClapTextModel,
    DynamicCache,
    StaticCache,
    masking_utils,
)

import spanattn
from spanattn.compat.transformers import attention_forward, register
from surfaces import on_each_device
from transformers_versions import EAGER_EXPERTS, IS_VERSION_4, from_version_5, models_mask, positions_for

SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 32}
TEXT = {**SIZES, "vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
GROUPED = {**TEXT, "num_key_value_heads": 1, "head_dim": 32}
SETTINGS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 4},
    "llama4_text": {**GROUPED, "attention_chunk_size": 3, "num_local_experts": 1, "intermediate_size_mlp": 32},
    "modernbert": {**TEXT, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "bloom": {"hidden_size": 64, "n_head": 2, "n_layer": 2, "vocab_size": 50, "initializer_range": 0.2},
    "bart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 50},
}
TWO_DOCUMENTS = [*range(5), *range(7)]
OFFSETS = torch.tensor([0, 5, 12])

register()


def twins(name, kind=AutoModel, device="cpu", **settings):
    """With eager attention, and with ours."""
    config = AutoConfig.for_model(name, **(settings or SETTINGS.get(name, TEXT)))
    build = ClapTextModel._from_config if name == "clap_text_model" else kind.from_config
    eager, ours = (
        build(copy.deepcopy(config), attn_implementation=attention, **EAGER_EXPERTS)
        for attention in ("eager", "spanattn")
    )
    ours.load_state_dict(eager.state_dict())
    return eager.to(device).eval(), ours.to(device).eval()


def tokens(rows=1, device="cpu"):
    return torch.randint(3, 49, (rows, 12), device=device)


def apart(model, row, lengths=(5, 7)):
    return torch.cat([model(part[None])[0][0] for part in row.split(list(lengths))])


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="eager")


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("name", "given"), [("llama", "ones"), ("mistral", "cache"), ("llama", "static")])
@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["uncompiled", "compiled"])
def test_documents_stay_apart_beside_a_mask_or_a_cache(name, given, wrap):
    (eager, ours), ids = twins(name, AutoModelForCausalLM), tokens(2)
    mask = torch.ones_like(ids) if given == "ones" else None
    cache = StaticCache(ours.config, 20) if given == "static" else None
    if cache is not None:
        cache.early_initialization(2, 1, 32, torch.float32, "cpu")
    got = wrap(ours)(
        ids, mask, torch.tensor([TWO_DOCUMENTS]), cache, use_cache=mask is None, **positions_for(12)
    ).logits
    assert_close(got, torch.stack([apart(eager, row) for row in ids]))


@on_each_device
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_rows_beside_padded_ones(name, device):
    (eager, ours), ids = twins(name, AutoModelForCausalLM, device), tokens(4, device)
    rows = [TWO_DOCUMENTS, [*range(11), 0], [1, *range(11)], [0, 0, *range(4), *range(5), 0]]
    valid = torch.ones_like(ids).bool()
    valid[1, -1] = valid[2, 0] = valid[3, :2] = valid[3, -1] = False
    got = ours(ids, attention_mask=valid.long(), position_ids=torch.tensor(rows, device=device)).logits
    for row, lengths in enumerate([(5, 7), (11,), (11,), (4, 5)]):
        assert_close(got[row, valid[row]], apart(eager, ids[row, valid[row]], lengths))


@pytest.mark.parametrize("given", ["ones", "cache", "neither"])
def test_positions_that_linger_at_zero_mean_what_they_do_to_eager(given):
    (eager, ours), ids = twins("llama"), tokens()
    inputs = {"position_ids": torch.tensor([[0, 0, 0, 0, *range(8)]]), "use_cache": given == "cache"}
    inputs["attention_mask"] = torch.ones_like(ids) if given == "ones" else None
    assert_close(ours(ids, **inputs)[0], eager(ids, **inputs)[0])


@pytest.mark.parametrize("positions", [[*range(3, 15)], [0, 1, 2, 5, 4, 3, *range(6, 12)]], ids=["late", "shuffled"])
def test_a_callers_cache_positions_mean_what_they_do_to_eager(positions):
    (eager, ours), ids = twins("mistral"), tokens()
    inputs = {"cache_position": torch.tensor(positions), "attention_mask": torch.ones_like(ids), "use_cache": False}
    assert_close(ours(ids, **inputs)[0], eager(ids, **inputs)[0])


def test_positions_that_repeat_after_a_cache_keep_the_cache():
    ids, results = tokens(), []
    for model in twins("llama"):
        cache = DynamicCache()
        model(ids[:, :8], None, None, cache)
        results.append(model(ids[:, 8:], None, torch.tensor([[8, 9, 8, 9]]), cache)[0])
    assert_close(*results)


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("name", ["llama", "llama4_text"])
def test_offsets_with_a_cache_and_with_chunks(name, is_static):
    (eager, ours), ids = twins(name), tokens()
    cache = StaticCache(ours.config, 20) if is_static else DynamicCache(config=ours.config)
    got = ours(ids, None, torch.tensor([TWO_DOCUMENTS]), cache, cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS)[0]
    assert_close(got[0], apart(eager, ids[0]))


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["uncompiled", "compiled"])
@from_version_5
def test_offsets_separate_an_encoders_documents(wrap):
    (eager, ours), ids = twins("modernbert"), tokens()
    assert_close(wrap(ours)(ids, cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS)[0][0], apart(eager, ids[0]))


def test_a_mask_that_is_kept_for_another_pass_follows_its_offsets():
    (eager, ours), ids, offsets = twins("llama"), tokens(), OFFSETS.clone()
    mask = models_mask("causal", ours.config, (1, 12))
    for first in (5, 9):
        offsets[1] = first
        got = ours(ids, mask, use_cache=False, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0]
        assert_close(got[0], apart(eager, ids[0], (first, 12 - first)))


@pytest.mark.parametrize("name", [pytest.param("clap_text_model", marks=from_version_5), "splinter"])
@pytest.mark.parametrize("ones", [False, True])
def test_no_mask_shows_every_key_whatever_the_layers_flag(name, ones):
    (eager, ours), ids = twins(name), tokens()
    mask = torch.ones_like(ids) if ones else None
    assert_close(ours(ids, attention_mask=mask)[0], eager(ids, attention_mask=mask)[0])


@pytest.mark.parametrize("images", [1, 2])
def test_a_vision_tower_leaves_the_texts_offsets_alone(images):
    """Two images of five tokens are as long as the text, so the offsets would fit."""
    vision = {**SIZES, "model_type": "clip_vision_model", "image_size": 4, "patch_size": 2}
    settings = {"vision_config": vision, "text_config": {**GROUPED, "model_type": "llama"}, "image_token_index": 49}
    eager, ours = twins("llava", **settings, vision_feature_layer=-1)
    ids, pixels, offsets = tokens()[:, :10], torch.randn(images, 3, 4, 4), torch.tensor([0, 4, 10])
    ids[0, : 4 * images] = 49
    inputs = {"input_ids": ids, "pixel_values": pixels, "use_cache": False}
    positions = torch.tensor([[*range(4), *range(6)]])
    got = ours(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0]
    assert_close(got, eager(**inputs, position_ids=positions)[0])


def test_a_decoder_that_shares_its_image_towers_config_takes_offsets():
    (eager, ours), ids = twins("llama", **GROUPED, image_size=4), tokens()
    assert_close(ours(ids, cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS)[0][0], apart(eager, ids[0]))


@from_version_5
def test_a_model_may_build_a_window_of_no_keys():
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    (eager, ours), ids = twins("qwen2_moe", **GROUPED, **experts, shared_expert_intermediate_size=8), tokens()
    assert ours.config.sliding_window == 0
    assert_close(ours(ids)[0], eager(ids)[0])


@pytest.mark.parametrize("name", ["mistral", "llama4_text"])
def test_a_mask_outlives_the_graph_that_built_it(name):
    (eager, ours), ids = twins(name), tokens(2)
    for layer in ours.layers:  # as experts do that are chosen in a loop
        layer.register_forward_hook(torch.compiler.disable(lambda *_: None))
    valid = torch.arange(12) < torch.tensor([[12], [10]])
    torch.compiler.reset()
    got = torch.compile(ours, backend="eager")(ids, valid.long())[0]
    assert_close(got[valid], eager(ids, valid.long())[0][valid])


@pytest.mark.parametrize("given", ["tensor", "chunks"])
def test_a_graph_may_break_at_attention_itself(given, monkeypatch):
    (eager, ours), ids = twins("llama4_text"), tokens()
    monkeypatch.setattr(spanattn.compat.transformers, "attention", torch.compiler.disable(spanattn.attention))
    if given == "tensor":
        inputs = {"attention_mask": torch.randn(1, 1, 12, 12)}
        expected = eager(ids, **inputs)[0][0]
    else:
        inputs = {"position_ids": torch.tensor([TWO_DOCUMENTS]), "cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}
        expected = apart(eager, ids[0])
    torch.compiler.reset()
    assert_close(torch.compile(ours, backend="eager")(ids, **inputs)[0][0], expected)


@from_version_5
def test_a_model_that_extends_only_a_tensor_gets_one():
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    ranks = {"q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "index_n_heads": 2, "index_head_dim": 32}
    layers = {"layer_types": ["sliding_attention", "compressed_sparse_attention"], "sliding_window": 4}
    (eager, ours), ids = twins("deepseek_v4", **GROUPED, **experts, **ranks, **layers), tokens()
    assert type(models_mask("causal", ours.config, (1, 12))) is torch.Tensor
    assert_close(ours(ids)[0], eager(ids)[0])


@pytest.mark.parametrize("shape", [(1, 1, 12, 9), (1, 1, 9, 12), (1, 3, 12, 12), (1, 1, 1, 12, 12)])
def test_a_mask_that_does_not_fit_names_the_layer(shape):
    layer, qkv = twins("llama")[1].layers[0].self_attn, torch.randn(3, 1, 2, 12, 8)
    with pytest.raises(ValueError, match="LlamaAttention passes a mask of shape"):
        attention_forward(layer, *qkv, torch.zeros(shape))


def test_padding_that_sees_no_key_leaves_a_row_as_it_is_alone():
    """Parakeet hides every key from its padding. In transformers 5.17 eager attention then makes the whole row NaN."""
    eager, ours = twins("parakeet_encoder", **SIZES, subsampling_conv_channels=8, initializer_range=0.2)
    valid = torch.arange(64) < torch.tensor([[64], [43]])
    sound = torch.randn(2, 64, 80) * valid[..., None]  # the first convolution reads the padding
    got, alone = ours(sound, valid.long())[0], eager(sound[1:, :43])[0][0]
    assert_close(got[1, : len(alone)], alone)
    assert got.isfinite().all()


@from_version_5
def test_an_encoder_without_padding_gets_no_mask_as_with_eager():
    for model in twins("splinter"):
        assert masking_utils.create_bidirectional_mask(model.config, torch.zeros(1, 12, 1), torch.ones(1, 12)) is None


def test_no_dropout_in_evaluation_whatever_the_layer_passes():
    layer, qkv = twins("llama")[1].layers[0].self_attn, torch.randn(3, 1, 2, 12, 8)
    assert_close(attention_forward(layer, *qkv, None, dropout=0.5)[0], attention_forward(layer, *qkv, None)[0])


@pytest.mark.parametrize("offsets", [[0, 5, 11], [5, 12]])
def test_offsets_may_leave_out_only_padding(offsets):
    (eager, ours), ids, offsets = twins("llama"), tokens(), torch.tensor(offsets)
    with pytest.raises(RuntimeError, match="LlamaAttention got cu_seq_lens_q that do not span its tokens"):
        ours(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    valid = (torch.arange(12) >= offsets[0]) & (torch.arange(12) < offsets[-1])
    got = ours(ids, valid[None], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0]
    assert_close(got[0, valid], apart(eager, ids[0, valid], offsets.diff().tolist()))


@from_version_5
def test_offsets_that_may_be_either_sequences_raise():
    with pytest.raises(ValueError, match="BartAttention got cu_seq_lens_q"):
        twins("bart")[1](tokens(), decoder_input_ids=tokens(), cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS)


def test_a_mask_that_may_be_added_or_may_hide_raises():
    with pytest.raises(ValueError, match=r"LlamaAttention passes a 4-D torch\.int64 mask"):
        twins("llama")[1](tokens(), torch.ones(1, 1, 12, 12, dtype=torch.int64))


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["uncompiled", "compiled"])
def test_a_model_with_attention_of_its_own_gets_eagers_mask(wrap):
    (eager, ours), ids = twins("bloom"), tokens(2)
    mask = (torch.arange(12) >= torch.tensor([[3], [0]])).long()
    assert_close(wrap(ours)(ids, attention_mask=mask)[0], eager(ids, attention_mask=mask)[0])


def test_a_model_that_computes_with_the_mask_gets_eagers():
    eager, ours = twins("mistral")
    valid = torch.arange(12) >= torch.tensor([[3], [0]])
    for use in (
        lambda m: m == 0,
        lambda m: m < -1,
        lambda m: 1 - m[:, :, -1] / 2,
        lambda m: torch.ones(12) + m,
        lambda m: torch.ones(2, 1, 12, 12).add_(m),
        lambda m: torch.cat([m, m], dim=-1),
        lambda m: m.to(torch.bool),
        lambda m: m.masked_fill(mask=m.bool(), value=3),
    ):
        masks = (models_mask("sliding_window_causal", m.config, (2, 12), valid) for m in (ours, eager))
        assert torch.equal(*map(use, masks))


class Reads(TorchFunctionMode):
    """Counts the operations that would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "item", "__bool__", "__int__", "nonzero", "equal")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("given", ["padding", "positions", "both", "offsets"])
def test_layers_share_one_plan_and_one_wait(given, monkeypatch):
    ours, ids, placements = twins("llama")[1], tokens(), []
    inputs = {
        "padding": {"attention_mask": torch.arange(12)[None] < 11},
        "positions": {"position_ids": torch.tensor([TWO_DOCUMENTS])},
        "offsets": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
    }
    inputs["both"] = {**inputs["padding"], **inputs["positions"]}

    def recording(q, k, v, mask, **options):
        placements.append(mask._placement(q, k))
        return spanattn.attention(q, k, v, mask, **options)

    monkeypatch.setattr(spanattn.compat.transformers, "attention", recording)
    with Reads() as reads:
        ours(ids, **inputs[given])
    assert reads.count == (given != "offsets") + IS_VERSION_4  # which also looks at `cache_position`
    assert placements[0] is placements[1]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_of_packed_and_padded_rows(use_reentrant):
    (eager, ours), ids = twins("llama"), tokens()
    ours.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    with torch.enable_grad():
        out = ours(ids, torch.arange(12)[None] < 11, torch.tensor([TWO_DOCUMENTS]), use_cache=False)[0]
        out[0, :11].sin().sum().backward()
        apart(eager, ids[0, :11], (5, 6)).sin().sum().backward()
    assert_close(ours.embed_tokens.weight.grad, eager.embed_tokens.weight.grad)
