"""Wrote the files beside it, under spanattn 0.1.0 (commit c8ac549) and torch 2.11. No later version may write them.

The command was: cd tests/python && PYTHONPATH=RELEASE/python python -m released.make
"""

import pickle

import torch

import spanattn
from released import replay
from released.replay import BLOCK, FOLDER, TOKENS, tokens_of, waves
from spanattn import masks
from spanattn.compat import flash_attn_interface


def every_mask(offsets, lengths, ranges, keep, additive):
    """Some mean something else, or raise, if they are written so in a later version."""
    spans = masks.spans(ranges, [[2, 9], [0, 7], [1, 6], [4, 12]], [0, 1, 2, 3])
    return {
        "causal": masks.causal() & masks.padded([9], [11]),
        "causal_top_left": masks.causal("top_left") & masks.padded([9], [11]),
        "window": masks.window(2, 1),
        "window_open": masks.window(None, 2) & masks.window(3, None),
        "window_shifted": masks.window(-1, 3),
        "window_empty": masks.window(-3, 1),
        "packed": masks.packed(offsets) & masks.causal(),
        "packed_apart": masks.packed([0, 3, 12], offsets) & masks.causal(),
        "packed_twice": masks.packed(offsets) & masks.packed([0, 7, 12]),
        "packed_and_padded": masks.packed(offsets) & masks.padded(k_lens=[9]) & masks.causal(),
        "padded_queries": masks.padded(lengths) & masks.causal(),
        "padded_keys": masks.padded(k_lens=lengths) & masks.causal(),
        "spans": spans,
        "spans_without_kinds": masks.spans(ranges, ranges),
        "blocks": masks.blocks(keep, (4, 6)),
        "dense": masks.dense(torch.arange(TOKENS) % 3 != 1),
        "dense_additive": masks.dense(additive),
        "combined": masks.dense([True] * 11 + [False]) & (spans | masks.blocks([[0, 1], [1, 0]], 6) & masks.causal()),
    }


def neighborhoods(tokens):
    return {
        "neighborhood_original": masks.neighborhood(tokens, 3),
        "neighborhood_current": masks.neighborhood(tokens, 3, coefficient=[1.0, 0.25], min_width=0.5),
    }


class Training(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.built_outside = masks.packed(torch.tensor([1, 4, 12])) & masks.window(2, 0)

    def forward(self, q, k, v, bias, sinks, slopes, scale, **tensors):
        def attend(mask, **options):
            return spanattn.attention(q, k, v, mask, return_lse=True, **options)

        one_sided = masks.padded(k_lens=tensors["lengths"])
        ks, vs = k.split([5, 7], 1), v.split([5, 7], 1)
        parts = [spanattn.attention(q, *part, return_lse=True) for part in zip(ks, vs, strict=True)]
        narrow = [t.bfloat16() for t in (q, k, v)]
        offsets = tensors["offsets"]
        return {
            **{name: attend(mask) for name, mask in every_mask(**tensors).items()},
            "no_mask": attend(None),
            "built_outside": attend(self.built_outside),
            "options": attend(one_sided, bias=bias, sinks=sinks, alibi_slopes=slopes, scale=0.4, softcap=1.5),
            "scale_tensor": attend(None, scale=scale, deterministic=True, backend="portable"),
            "dropout": attend(masks.packed(offsets), dropout_p=0.25),
            "bfloat16": spanattn.attention(*narrow, masks.causal(), out_dtype=torch.float32, return_lse=True),
            "merge": spanattn.merge(*zip(*parts, strict=True)),
            "chunks": spanattn.chunked_attention(q, ks, vs, masks.causal(), return_lse=True),
            "flash_varlen": [
                flash_attn_interface.flash_attn_varlen_func(
                    q[0], k[0], v[0], offsets, offsets, None, None, seqused_k=offsets.diff() - 1, causal=True
                )
            ],
        }


class Video(torch.nn.Module):
    """Its length is dynamic, so its masks' integers are expressions."""

    def forward(self, q, k, v):
        cases = {name: replay.attend_by_blocks(q, k, v, m) for name, m in neighborhoods(q.shape[1] * BLOCK).items()}
        return {**cases, "window": spanattn.attention(q, k, v, masks.window(q.shape[1] - 9, 0), return_lse=True)}


class Decoding(torch.nn.Module):
    def forward(self, q, k, v, k_cache, v_cache, k_flash_cache, v_flash_cache, lengths, table, slots, cos, sin):
        def attend(q, mask, **options):
            return spanattn.attention(q, k_cache, v_cache, mask, return_lse=True, **options)

        pages, rotary = {"page_table": table, "first_slots": slots}, {"rotary_cos": cos, "rotary_sin": sin}
        longer, turned = spanattn.append(k_cache, v_cache, k, v, lengths, q=q, **pages, **rotary)
        cases = {"append": [longer, turned]}
        cases["paged"] = attend(turned, masks.padded(k_lens=longer) & masks.window(2, 0), softcap=1.5, **pages)

        new = [t.flatten(0, 1) for t in (k, v)]
        turning = {"positions": 1, "rotary_interleaved": True, **rotary}
        longest = spanattn.append(k_cache, v_cache, *new, longer, cu_seqlens=[0, 1, 4], **pages, **turning)
        cases["append_packed"] = [longest]
        packing = masks.packed([0, 3, 4], torch.nn.functional.pad(longest.cumsum(0), (1, 0))) & masks.causal()
        cases["paged_packed"] = attend(q.flatten(0, 1), packing, page_table=table, sinks=[0.5, -1.0])
        cases["slots_alone"] = spanattn.attention(
            q, k_cache[:2], v_cache[:2], masks.padded(k_lens=[3, 2]), first_slots=slots, return_lse=True
        )
        # Without `causal`, all of a sequence's queries turn by one position.
        cases["flash_cache"] = [
            flash_attn_interface.flash_attn_with_kvcache(
                q, k_flash_cache, v_flash_cache, k, v, cache_seqlens=lengths, **rotary
            )
        ]
        return cases


class Backward(torch.nn.Module):
    """As a graph that was traced with its backward pass holds it."""

    def forward(self, q, k, v, bias):
        inputs = (q, k, v, [0, 0, 0, -3, 1, 0], [], bias, None, None, None, None, 0.0, 0.0, False, None, None)
        out, lse, parts = torch.ops.spanattn.attention(*inputs)
        return {
            "backward": torch.ops.spanattn.attention_backward(q.cos(), None, out, lse, parts, [True, False], *inputs)
        }


def mask_tensors(shift):
    """A program is traced with other values than it runs on."""
    return {
        "offsets": torch.tensor([2 - shift, 5 + 3 * shift, 11 + shift]),
        "lengths": torch.tensor([9 - 2 * shift], dtype=torch.int32),
        "ranges": torch.tensor([[0, 2 + shift], [2, 6], [6, 9], [9, 12 - shift]]),
        "keep": waves(2, 3, 2, rate=2.3 + shift) > -0.3,
        "additive": waves(TOKENS, rate=1.9).masked_fill(torch.arange(TOKENS) == 3 + shift, -torch.inf),
    }


def qkv(batch, tokens):
    return dict(zip("qkv", tokens_of(batch, tokens), strict=True))


def learnt(inputs):
    for name in inputs.keys() & {"q", "k", "v", "bias", "sinks", "additive"}:
        inputs[name].requires_grad_()
    return inputs


def training_inputs(shift):
    options = {
        "bias": waves(2, 1, TOKENS, rate=2.9),
        "sinks": torch.tensor([0.5, -1]),
        "slopes": torch.tensor([0.5, 0.1]),
    }
    return learnt({**qkv(1, TOKENS), **options, "scale": torch.tensor(0.3 + shift), **mask_tensors(shift)})


def decoding_inputs(shift):
    shapes = {"k_cache": (5, 4), "v_cache": (5, 4), "k_flash_cache": (2, 6), "v_flash_cache": (2, 6)}
    return {
        **qkv(2, 2),
        **{name: waves(*shape, 1, 2, rate=0.3 + n) for n, (name, shape) in enumerate(shapes.items())},
        "lengths": torch.tensor([3 + shift, 1], dtype=torch.int32),
        "table": torch.tensor([[4, shift], [3, 2]], dtype=torch.int32),
        "slots": torch.tensor([shift, 2], dtype=torch.int32),
        "cos": torch.arange(8.0)[:, None].cos(),
        "sin": torch.arange(8.0)[:, None].sin(),
    }


def save(name, program):
    for module in program.graph_module.modules():
        for node in module.graph.nodes:  # the rest holds paths of the machine
            node.meta = {key: node.meta[key] for key in ("val", "unbacked_bindings") if key in node.meta}
    torch.export.save(program, FOLDER / f"{name}.pt2")


def main():
    def export(module, inputs, **options):
        return torch.export.export(module, (), inputs, **options)

    tokens = torch.export.Dim("tokens", min=10, max=64)
    backward_inputs = {**qkv(1, TOKENS), "bias": waves(TOKENS, rate=2.9)}
    save("training", export(Training(), training_inputs(0)))
    save("video", export(Video(), qkv(1, 14), dynamic_shapes={name: {1: tokens} for name in "qkv"}))
    save("decoding", export(Decoding(), decoding_inputs(0)))
    # This form names the operators' arguments.
    save("decoding_functional", export(Decoding(), decoding_inputs(0)).run_decompositions({}))
    save("backward", export(Backward(), backward_inputs))
    inputs = {
        "training": training_inputs(1),
        "video": learnt(qkv(1, TOKENS)),
        "decoding": decoding_inputs(1),
        "decoding_functional": decoding_inputs(1),
        "backward": backward_inputs,
    }
    recorded = {
        "inputs": inputs,
        "inferred": {name: replay.infer(replay.load_program(name), inputs[name]) for name in inputs},
        "trained": {name: replay.train(replay.load_program(name), inputs[name]) for name in ("training", "video")},
    }

    tensors = mask_tensors(0)
    (FOLDER / "masks.pickle").write_bytes(
        pickle.dumps((every_mask(**tensors) | neighborhoods(TOKENS * BLOCK), tensors))
    )
    loaded, tensors = replay.load_masks()
    recorded["masks"] = replay.use_masks(loaded)
    recorded["cells"] = {name: loaded[name].to_dense(TOKENS, TOKENS) for name in every_mask(**tensors)}
    for name, tensor in mask_tensors(1).items():
        tensors[name].copy_(tensor)
    recorded["masks_after_writes"] = replay.use_masks(loaded)
    torch.save(recorded, FOLDER / "results.pt")


if __name__ == "__main__":
    main()
