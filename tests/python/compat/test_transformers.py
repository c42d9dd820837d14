import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    CompileConfig,
    DynamicCache,
    GenerationConfig,
    StaticCache,
    masking_utils,
)

import reference
import spanattn
from spanattn.compat.transformers import attention_forward, create_mask, register
from spanattn.masks._terms import BAND, PADDED
from surfaces import CPU, check, everywhere, on_each_device
from transformers_versions import EAGER_EXPERTS, from_version_5, models_mask

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 64}
COMMON = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.1}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
DECODERS = {
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 9},
    "gemma2": {**GROUPED, "sliding_window": 9, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {**GROUPED, "sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},  # it has sinks
}
ENCODERS = {"bert": {}, "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}}
TOKENS = 40

register()


def build(name, device, kind=AutoModelForCausalLM, **settings):
    config = AutoConfig.for_model(name, **SIZES, **COMMON, **{**DECODERS, **ENCODERS}.get(name, {}), **settings)
    return kind.from_config(config, attn_implementation="eager", **EAGER_EXPERTS).to(device).eval()


def with_ours(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("spanattn")
    assert model.config._attn_implementation == "spanattn"
    return model


def batch(device, padding="left"):
    mask = torch.ones(3, TOKENS, dtype=torch.int64, device=device)
    if padding == "left":
        mask[0, :13] = mask[2, :1] = 0
    elif padding == "holes":
        mask[0, 25:] = mask[1, 5:9] = 0
    return {"input_ids": torch.randint(3, 100, mask.shape, device=device), "attention_mask": mask}


def outputs_and_gradients(model, inputs, forward=None):
    """At the valid tokens, under fixed random weights of a loss."""
    out = (forward(model) if forward else model(**inputs)[0]).float()
    out = out[inputs["attention_mask"].bool()] if "attention_mask" in inputs else out
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
    gradients = torch.autograd.grad(out, list(model.parameters()), weights, materialize_grads=True)
    return out.detach(), torch.cat([gradient.float().flatten() for gradient in gradients])


def assert_as_eager(model, inputs, dtype=torch.float32, exact=None):
    """In bfloat16 we may stray from the float32 model twice as far as eager attention does."""
    exact = exact or outputs_and_gradients(model, inputs)
    allowed = [2e-5 * result.norm() for result in exact]
    if dtype != torch.float32:
        rounded = outputs_and_gradients(copy.deepcopy(model).to(dtype), inputs)
        allowed = [2 * (a - b).norm() for a, b in zip(rounded, exact, strict=True)]
    for got, expected, bound in zip(
        outputs_and_gradients(with_ours(model).to(dtype), inputs), exact, allowed, strict=True
    ):
        assert (got - expected).norm() <= bound


@everywhere
@pytest.mark.parametrize("padding", ["none", "left", "holes"])
@pytest.mark.parametrize("name", DECODERS)
def test_logits_and_gradients(place, name, padding):
    assert_as_eager(build(name, place.device), batch(place.device, padding), place.dtype)


@pytest.mark.parametrize("padding", ["none", "holes"])
@pytest.mark.parametrize("name", ENCODERS)
@from_version_5
def test_encoders(name, padding):
    assert_as_eager(build(name, "cpu", AutoModel), batch("cpu", padding))


def test_position_bias_and_cross_attention():
    config = AutoConfig.for_model("t5", vocab_size=100, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)
    models = [AutoModel.from_config(copy.deepcopy(config), attn_implementation=n).eval() for n in ("eager", "spanattn")]
    models[1].load_state_dict(models[0].state_dict())
    inputs = {**batch("cpu"), "decoder_input_ids": torch.randint(100, (3, TOKENS))}
    torch.testing.assert_close(*(outputs_and_gradients(model, inputs) for model in models), rtol=1e-3, atol=1e-3)


def test_an_unknown_pattern_becomes_a_dense_mask():
    chunked = {"attention_chunk_size": 8, "num_local_experts": 1, "intermediate_size_mlp": 64}
    assert_as_eager(build("llama4_text", "cpu", **GROUPED, **chunked), batch("cpu"))


@pytest.fixture
def steps(monkeypatch):
    """For each call with few queries, whether its mask is only lengths and bands."""
    seen = []

    def recording(q, k, v, mask, **options):
        if q.shape[1] <= 32:
            seen.append(mask is None or all(term.kind in (BAND, PADDED) for term in mask._terms))
        return spanattn.attention(q, k, v, mask, **options)

    monkeypatch.setattr(spanattn.compat.transformers, "attention", recording)
    return seen


@on_each_device
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "gpt_oss"])
def test_greedy_generation(device, name, cache, steps):
    model = build(name, device)
    options = {"max_new_tokens": 6, "cache_implementation": cache, "output_logits": True, "disable_compile": True}
    for inputs in (batch(device), batch(device, "none")):
        got, expected = (
            m.generate(**inputs, **options, return_dict_in_generate=True) for m in (with_ours(model), model)
        )
        assert torch.equal(got.sequences, expected.sequences)
        torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert steps == [True] * 20


def test_compiled_generation_decodes_with_one_graph():
    graphs = []

    def backend(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes if "spanattn" in str(node.target)])
        return graph

    model, inputs, config = build("llama", "cpu"), batch("cpu"), CompileConfig(True, backend=backend, mode=None)
    config._compile_all_devices = True
    got = with_ours(model).generate(**inputs, max_new_tokens=5, cache_implementation="static", compile_config=config)
    assert torch.equal(got, model.generate(**inputs, max_new_tokens=5))
    assert graphs == [["spanattn.paged_attention"] * 2]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad], ids=["inference", "gradients"])
@pytest.mark.parametrize("padding", ["left", "holes"])
def test_a_step_of_several_tokens(mode, padding, steps):
    model, (ids, mask) = build("gemma2", "cpu"), batch("cpu", padding).values()
    expected, model = model(ids, mask).logits[1:, 35:], with_ours(model)
    with mode():
        cache = StaticCache(model.config, TOKENS + 9) if mode is torch.inference_mode else DynamicCache()
        model(ids[:, :35], mask[:, :35], None, cache)
        torch.testing.assert_close(model(ids[:, 35:], mask, None, cache).logits[1:], expected, rtol=1e-4, atol=1e-4)
    assert all(steps) == (padding == "left" and mode is torch.inference_mode)


@torch.inference_mode()
@from_version_5
def test_a_model_may_edit_a_steps_dense_mask():
    (q, k, v), valid = CPU.inputs(2, 1, 9), torch.arange(7) >= torch.tensor([[2], [0]])
    function = masking_utils.causal_mask_function
    mask = create_mask(2, 1, 9, 6, mask_function=function, attention_mask=valid, allow_is_causal_skip=False)
    visible = torch.nn.functional.pad(valid, (0, 2))[:, None, None]
    for _ in range(2):
        torch.testing.assert_close(called_directly(True, mask)(q, k, v), reference.attention(q, k, v, visible)[0])
        mask[..., 4], visible[..., 4] = -torch.inf, False


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_prompt_read_in_two_parts(name):
    model, (ids, mask) = build(name, "cpu"), batch("cpu").values()
    expected, model = model(ids, mask).logits[:, 25:], with_ours(model)
    cache = DynamicCache(config=model.config)
    model(ids[:, :25], mask[:, :25], None, cache)
    torch.testing.assert_close(model(ids[:, 25:], mask, None, cache).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("signal", ["positions", "positions-with-cache", "offsets"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_documents_are_as_if_alone(name, signal):
    model, ids, lengths = build(name, "cpu"), torch.randint(3, 100, (2, TOKENS)), [15, 1, 24, 28, 12]
    inputs = {"input_ids": ids, "use_cache": signal == "positions-with-cache"}
    if signal == "offsets":  # rotary embeddings see only differences of position
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.tensor([0, *lengths]).cumsum(0)
    else:
        inputs["position_ids"] = torch.cat([torch.arange(length) for length in lengths]).view(ids.shape)

    def alone(model):
        return torch.cat([model(part[None]).logits[0] for part in ids.flatten().split(lengths)]).view(2, TOKENS, -1)

    assert_as_eager(model, inputs, exact=outputs_and_gradients(model, inputs, alone))


@pytest.mark.parametrize("kind", ["causal", "sliding_window_causal"])
def test_padding_and_packing_make_no_dense_mask(kind):
    config = with_ours(build("mistral", "cpu")).config
    for padding, positions in ((batch("cpu")["attention_mask"], None), (None, torch.arange(TOKENS)[None] % 7)):
        mask = models_mask(kind, config, (3, TOKENS), padding, positions)
        assert mask.to("cpu", non_blocking=True).contiguous() is mask  # as accelerate and `generate` treat it
        assert mask.shape == (3, 1, TOKENS, TOKENS)
        assert mask.sight.dense is None
        assert mask.built is None


def test_compiled_without_graph_breaks():
    model, inputs = build("llama", "cpu"), batch("cpu")
    packed = {"input_ids": inputs["input_ids"], "position_ids": torch.arange(TOKENS)[None] % 7}
    compiled = torch.compile(with_ours(model), fullgraph=True, backend="eager")
    with torch.no_grad():
        for case, rows in ((inputs, 1), (packed, slice(None))):
            got, expected = (each(**case, use_cache=False).logits[rows] for each in (compiled, model))
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_pretrained_gpt2():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(
        ["The capital of France is", "Attention, in a transformer, lets each token"], padding=True, return_tensors="pt"
    )
    assert not inputs.attention_mask.all()
    results, texts = [], []
    for name in ("spanattn", "eager"):
        model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", attn_implementation=name)
        results.append(outputs_and_gradients(model, inputs))
        texts.append(tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=10, do_sample=False)))
    assert texts[0] == texts[1]
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() <= 1e-4 * expected.norm()


def called_directly(is_causal, mask=None, **keywords):
    def call(*qkv):
        out, weights = attention_forward(
            SimpleNamespace(is_causal=is_causal), *(t.transpose(1, 2) for t in qkv), mask, **keywords
        )
        assert weights is None
        return out

    return call


@everywhere
def test_flags_apply_without_a_mask(place):
    sinks, bias, valid = torch.randn(4, device=place.device), place.randn(1, 4, 90, 150), torch.rand(2, 150) < 0.8
    call = called_directly(
        True, valid.to(place.device), sliding_window=31, scaling=0.2, softcap=5.0, s_aux=sinks, position_bias=bias
    )
    visible = reference.window(30, 0)(90, 150) & valid[:, None, None]
    check(call, *place.inputs(2, 90, 150), visible, scale=0.2, softcap=5.0, sinks=sinks, bias=bias)


@everywhere
def test_restarting_positions_without_a_mask(place):
    positions = torch.cat([torch.arange(50), torch.arange(100)]).to(place.device)[None]
    visible = reference.packed([0, 50, 150], [0, 50, 150], 150, 150, reference.window(30, 30))
    check(called_directly(False, sliding_window=31, position_ids=positions), *place.inputs(2, 150, 150), visible)


def test_a_padding_mask_shorter_than_a_static_cache():
    visible = reference.padded([10, 10], [20, 20], 10, 30, reference.causal)
    check(called_directly(True, torch.ones(2, 20)), *CPU.inputs(2, 10, 30), visible, inside=visible)


def test_bad_input():
    inputs = CPU.inputs(2, 8, 8)
    with pytest.raises(NotImplementedError, match="passes head_mask"):
        called_directly(True, head_mask=torch.ones(4))(*inputs)
    with pytest.raises(ValueError, match="whose padding they may or may not count"):
        called_directly(True, torch.ones(2, 8), cu_seq_lens_q=torch.tensor([0, 5, 16]))(*inputs)


@on_each_device
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
@from_version_5
@pytest.mark.skipif(
    not hasattr(getattr(transformers, "ContinuousBatchingConfig", None), "page_size"), reason="5.17 is refused"
)
def test_generate_batch_gives_each_request_its_own_tokens(device, name, monkeypatch):
    """Batches of 16 tokens mix decoding with chunks of a prefill, and the longer prompts outgrow the window."""
    eager, prompts = build(name, device), [torch.randint(3, 100, (length,)).tolist() for length in (5, 37, 1, 20)]
    settings = {"max_new_tokens": 6, "do_sample": False}
    expected = [eager.generate(torch.tensor([p], device=device), **settings)[0, len(p) :].tolist() for p in prompts]

    model, calls, attention = with_ours(eager), [], spanattn.attention
    monkeypatch.setattr("spanattn.compat.transformers.attention", lambda *a, **k: calls.append(1) or attention(*a, **k))
    results = model.generate_batch(
        prompts,
        GenerationConfig(**settings, eos_token_id=-1, pad_token_id=0),
        transformers.ContinuousBatchingConfig(page_size=8, num_blocks=64, max_batch_tokens=16),
        progress_bar=False,
    )
    got = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    assert [got[tuple(prompt)] for prompt in prompts] == expected
    assert len(calls) >= 6
    assert model.config._attn_implementation == "spanattn"


def test_a_layer_that_leaves_its_pages_to_us_is_refused():
    layer, q, offsets = (
        with_ours(build("llama", "cpu")).model.layers[0].self_attn,
        CPU.randn(1, 4, 3, 32),
        torch.tensor([0, 3]),
    )
    batching = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "write_index": [], "cache": object()}
    with pytest.raises(NotImplementedError, match=r"LlamaAttention .* continuous batching"):
        attention_forward(layer, q, q, q, None, **batching)
