"""Models whose indexer picks the keys that each query sees."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import reference
from spanattn.compat.transformers import attention_forward
from stored_keys import counts_of, random_lists
from surfaces import CPU, on_each_device
from test_transformers_meaning import GROUPED, TEXT, assert_close, twins
from transformers_versions import from_version_5

# One layer, since 5.17's indexer also scores the padding, where eager attention leaves other values than ours.
INDEXER = {"num_hidden_layers": 1, "index_n_heads": 2, "index_head_dim": 32, "mlp_layer_types": ["dense"]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
BLOCKS = {"index_block_size": 4, "index_topk_blocks": 3, "sparse_attention_config": {"sparse_attention_freq": [1]}}
MODELS = {
    "deepseek_v32": {**TEXT, **INDEXER, **LATENT, "num_key_value_heads": 2, "head_dim": 16, "index_topk": 7},
    "minimax_m3_vl_text": {**GROUPED, **INDEXER, **BLOCKS, "num_attention_heads": 4, "num_key_value_heads": 2}
    | {"rotary_dim": 16, "dense_intermediate_size": 32},
}


@from_version_5
@on_each_device
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_padded_prompt_and_the_next_step(name, device):
    ids = torch.randint(3, 49, (2, 31), device=device)
    valid = torch.arange(31, device=device) >= torch.tensor([[0], [6]], device=device)  # it ends inside a block

    def logits(model):
        prompt = model(ids[:, :30], attention_mask=valid[:, :30], use_cache=True)
        step = model(ids[:, 30:], attention_mask=valid, past_key_values=prompt.past_key_values)
        return torch.cat([prompt.logits, step.logits], 1)[valid]

    eager, ours = twins(name, AutoModelForCausalLM, device, **MODELS[name])
    assert ours.model.layers[0].self_attn.indexer is not None
    assert_close(logits(ours), logits(eager))


def layer():
    module = torch.nn.Module()
    module.config = type("Config", (), {"_attn_implementation": "spanattn"})
    return module


@pytest.mark.parametrize("is_causal", [False, True])
def test_lists_narrow_a_mask_that_does_not_hold_them(is_causal):
    (q, k, v), lists = CPU.inputs(2, 20, 20), random_lists(2, 20, 1, 9, keys=20)
    visible = reference.causal(20, 20) | (not is_causal)
    mask = torch.where(visible, 0, -torch.inf)[None, None] if is_causal else None
    out, _ = attention_forward(layer(), *(t.transpose(1, 2) for t in (q, k, v)), mask, indices=lists[:, :, 0])
    assert_close(out, reference.attention(q, k, v, visible & (counts_of(lists, 20, 4) > 0))[0])


def test_blocks_without_a_mask_are_refused():
    with pytest.raises(NotImplementedError, match="passes block_indices without"):
        attention_forward(layer(), *CPU.inputs(1, 2, 2), None, block_indices=torch.zeros(1, 1, 4, 1))
