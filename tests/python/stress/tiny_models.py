"""Any architecture of transformers, shrunk from its default config, with random weights and inputs that it takes."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from transformers_versions import EAGER_EXPERTS

MOST_PARAMETERS = 15_000_000
BATCH, TOKENS, VOCABULARY = 2, 12, 128

# The last table that has an architecture gives its class, so one that can generate is preferred.
_CLASSES = {
    **modeling_auto.MODEL_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
ARCHITECTURES = sorted(_CLASSES)

# Patterns of a setting's name, and the most that it may be. The first to match counts.
_LIMITS = {
    r".*vocab(_size.*)?": VOCABULARY,
    r"(.*_)?(num_key_value_heads|num_kv_heads|n_head_kv|kv_n_heads)": 2,
    r"(.*_)?(heads|n_head|num_head)": 4,
    r"qk_(no|ro)pe_head_dim": 8,
    r"(.*_)?(head_dim|head_size|d_kv|d_head|dim_head|kv_channels)": 16,
    r"rotary_dim": 8,
    r"hidden_size_per_layer_input": 8,
    r".*(intermediate|ffn|d_ff|d_inner|n_inner|mlp_dim|feedforward|feed_forward|lora_rank).*": 32,
    r".*(hidden_size|hidden_dim|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|projection_dim).*|dim": 64,
    r"(base|latent)_channels": 32,
    r"attn_layer_period|full_attention_interval|layer_group_size": 2,
    r"attn_layer_offset": 1,
    r"(.*_)?(experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|selected_experts)": 2,
    r"(.*_)?experts": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|num_nextn_predict_layers": 1,
    r"num_kv_shared_layers": 0,
    r"(.*_)?sliding_window(_size)?|attention_chunk_size|local_attention|attention_window(_size)?": 4,
    r"(.*_)?(max_position_embeddings|n_positions)": 512,
    r"max_source_positions": 32,
    r"(mamba_)?(chunk_size|d_state|state_size)": 8,
}
_DEPTH = r"(.*_)?(num_hidden_layers|num_layers|n_layers?|encoder_layers|decoder_layers|depth|num_hidden_layers_.*)"
# Settings that default configs leave empty, and that their models need.
_REQUIRED = {
    "vocab_size": VOCABULARY,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "mask_token_id": VOCABULARY - 1,
    "decoder_start_token_id": 1,
    "clip_qkv": 8.0,
    "prediction_length": 4,
    "attn_layer_indices": [1],
    "moe_intermediate_size": 32,
    "num_experts": 4,
    "top_k_experts": 2,
    "vocabulary_map": {"<image>": VOCABULARY - 1},
}


def _shrunk(settings, depth, narrows, key_heads=2):
    """`depth` layers, of as many kinds as there are; with `narrows`, narrow ones."""
    small = dict(settings)
    depths = {v for name, v in settings.items() if re.fullmatch(_DEPTH, name) and type(v) is int and v > depth}
    for name, value in settings.items():
        is_list = isinstance(value, (list, tuple))
        if name in ("per_layer_config", "stage_names", "out_features", "out_indices") and depths:
            del small[name]  # the config derives them again
        elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
            small[name] = _shrunk(value, depth, narrows, key_heads)
        elif value is None:
            small[name] = _REQUIRED.get(name)
        elif is_list and len(value) in depths and name != "mrope_section":
            kinds = [item for index, item in enumerate(value) if item not in value[:index]]
            small[name] = (kinds[:1] * depth + kinds)[-depth:] if len(kinds) < depth else kinds[:depth]
        elif is_list and narrows and name in ("hidden_sizes", "embed_dims", "conv_dim"):
            small[name] = [min(size, 64) for size in value]
        elif is_list and name in ("depths", "depth"):
            small[name] = [min(stage, 2) for stage in value]
        elif type(value) is float and "attn_logit_softcap" in name:
            small[name] = 1.0
        elif type(value) is not int:
            continue
        elif re.fullmatch(_DEPTH, name):
            small[name] = min(value, depth)
        elif re.search(r"token_(id|index)$|_idx$", name) and value >= VOCABULARY:
            small[name] = 0 if "pad" in name else VOCABULARY - 1 - value % 16
        elif name == "image_size" and type(settings.get("patch_size")) is int:
            small[name] = min(value, 4 * settings["patch_size"]) if narrows else value
        elif name == "num_key_value_heads" and narrows:
            small[name] = min(value, 4 if "qk_rope_head_dim" in settings else key_heads)
        elif narrows or "vocab" in name:
            small[name] = min([value, *[most for key, most in _LIMITS.items() if re.fullmatch(key, name)][:1]])
    if set(small.get("layer_types") or ()) == {"linear_attention"} and "num_attention_heads" in small:
        small["layer_types"] = [*small["layer_types"][:-1], "full_attention"]
    if narrows and "qk_rope_head_dim" in settings and small.get("head_dim"):
        small["head_dim"] = small["qk_rope_head_dim"]
    if "kv_n_heads" in settings:
        small.setdefault("rope_theta", 1e4)
    if narrows and "mamba_d_head" in settings:
        small.update(mamba_d_head="auto", **({"mamba_d_ssm": 64} if "mamba_d_ssm" in settings else {}))
    return small


def _with_rotary_sections(settings, sections):
    """Three-axis rotary embeddings split a head's channels, by default a large head's."""
    small = {k: _with_rotary_sections(v, sections) if isinstance(v, dict) else v for k, v in settings.items()}
    return {**small, "mrope_section": sections} if "rope_type" in small else small


def _changes(small, settings):
    """Without the lists of layers and all that is unchanged, which a config then derives from the new sizes."""
    changed = {}
    for name, value in small.items():
        if isinstance(value, dict) and "model_type" in value:
            changed[name] = _changes(value, settings[name])
        elif name == "model_type" or (value != settings.get(name) and not name.endswith("_types")):
            changed[name] = value
    return changed


def configs(architecture):
    """Functions that make tiny configs in several ways, some of which the architecture refuses."""
    kind = transformers.CONFIG_MAPPING[architecture]
    settings = kind().to_dict()
    tiny = _shrunk(settings, 2, True)
    ways = [
        _with_rotary_sections(tiny, [2, 2, 4]) if "mrope_section" in str(settings) else tiny,
        _changes(_shrunk(settings, 4, True, key_heads=4), settings),
        _with_rotary_sections(tiny, [2, 2, 4]),
        _with_rotary_sections(tiny, [1, 1, 2]),
        _changes(_shrunk(settings, 100, True), settings),
        _shrunk(settings, 2, False),
    ]
    return [lambda small=small: kind.from_dict(copy.deepcopy(small)) for small in ways]


def build(architecture, config, attention):
    names = _CLASSES[architecture]
    kind = getattr(transformers, names if isinstance(names, str) else names[0])
    options = {"attn_implementation": attention, "dtype": torch.float32, **EAGER_EXPERTS}
    if attention == "eager":
        with torch.device("meta"):
            size = sum(p.numel() for p in kind._from_config(config(), **options).parameters())
        if size > MOST_PARAMETERS:
            raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    model = kind._from_config(config(), **options).eval()
    # The usual initial weights are so small, and gates so closed, that attention would hardly reach the output.
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            if parameter.dim() > 1 and parameter.numel():
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            elif parameter.numel() and parameter.abs().max() < 1e-3:
                parameter.add_(torch.rand_like(parameter), alpha=0.3)
    return model


def _setting(config, names, default):
    for part in (getattr(config, "vision_config", None), getattr(config, "audio_config", None), config):
        for name in names.split():
            if value := getattr(part, name, None):
                return value[-1] if isinstance(value, (list, tuple)) else value
    return default


def _media(model, accepted):
    """Guesses at the images, sounds and series that a model takes."""
    config = model.config
    channels, side = _setting(config, "num_channels in_channels", 3), _setting(config, "image_size", 64)
    frames, patch = _setting(config, "num_frames frames_per_clip", 2), _setting(config, "patch_size", 14)
    for grid in {"grid_thw", "image_grid_thw"}.intersection(accepted):
        width = channels * _setting(config, "temporal_patch_size", 1) * patch * patch
        yield {accepted[0]: torch.randn(32, width), grid: torch.tensor([[1, 4, 4]] * 2)}
    for name in {"pixel_values", "pixel_values_videos"}.intersection(accepted):
        yield {name: torch.randn(BATCH, channels, side, side)}
        if side <= 128:
            yield {name: torch.randn(BATCH, min(frames, 16), channels, side, side)}
    bins = _setting(config, "num_mel_bins feature_projection_input_dim input_feat_per_channel feature_size", 80)
    if "input_features" in accepted:
        yield {"input_features": torch.randn(BATCH, bins, 64)}
        yield {"input_features": torch.randn(BATCH, 64, bins)}
        yield {"input_features": torch.randn(BATCH, 1, 64, bins)}
    if "input_features_mask" in accepted and "input_ids" not in accepted:
        for shape in ((bins, 64), (64, bins)):
            yield {"input_features": torch.randn(BATCH, *shape), "input_features_mask": torch.ones(BATCH, 64).long()}
    if "input_values" in accepted:
        yield {"input_values": torch.randn(BATCH, 4000)}
        yield {"input_values": torch.randn(BATCH, 1, 4000)}
        yield {"input_values": torch.randn(BATCH, _setting(config, "max_length", 64), bins)}
    if "past_values" in accepted:
        length = _setting(config, "context_length", 64)
        yield {"past_values": torch.randn(BATCH, length, _setting(config, "num_input_channels", 1))}
        yield {"past_values": torch.randn(BATCH, length)}


def inputs(model):
    """Guesses at a call's arguments, the fullest first."""
    accepted = list(inspect.signature(model.forward).parameters)
    text = {"input_ids": torch.randint(4, 24, (BATCH, TOKENS))} if "input_ids" in accepted else {}
    target = {"decoder_input_ids": torch.randint(4, 24, (BATCH, TOKENS))} if "decoder_input_ids" in accepted else {}
    if "bbox" in accepted and text:
        text["bbox"] = torch.tensor([0, 0, 1, 1]).repeat(BATCH, TOKENS, 1)
    for media in _media(model, accepted):
        yield {**text, **target, **media}
    if text:
        yield {**text, **target}
