"""Saves the q, k and v of every layer of GPT-2, reading real text, for `spanattn bench --inputs`.

    python examples/capture_gpt2.py gpt2.safetensors
    spanattn bench --inputs gpt2.safetensors --causal

Needs transformers and safetensors. The model, about 550 MB, is downloaded on first use.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoTokenizer, GPT2Model

from spanattn.cli.files import output_path

MODEL = "openai-community/gpt2"


def capture(model: GPT2Model, token_ids: Tensor) -> dict[str, Tensor]:
    """Each layer's attention inputs as `layerN.q`, `layerN.k` and `layerN.v`, `[batch, tokens, heads, head size]`."""
    projections: list[Tensor] = []

    def keep(_module: nn.Module, _inputs: object, qkv: Tensor) -> None:
        projections.append(qkv.unflatten(-1, (3, model.config.n_head, -1)))

    hooks = [block.get_submodule("attn.c_attn").register_forward_hook(keep) for block in model.h]
    with torch.no_grad():
        model(token_ids)
    for hook in hooks:
        hook.remove()
    return {
        f"layer{layer}.{name}": tensor.contiguous()
        for layer, qkv in enumerate(projections)
        for name, tensor in zip("qkv", qkv.unbind(2), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=output_path, help="the .safetensors file to write")
    parser.add_argument(
        "--text", type=Path, default=Path(__file__).parents[1] / "LICENSE", help="default: this project's licence"
    )
    parser.add_argument("--tokens", type=int, default=1024, help="at most 1024, the default")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    arguments = parser.parse_args()
    if not 1 <= arguments.tokens <= 1024:
        parser.error(f"--tokens is {arguments.tokens}; GPT-2 reads 1 to 1024")

    try:
        # GPT-2 spends a token on every space of an indent.
        text = " ".join(arguments.text.read_text(encoding="utf-8").split())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text}: {error}")
    if arguments.output.exists() and arguments.output.samefile(arguments.text):
        parser.error(f"{arguments.output} would overwrite the text; name another file")
    if not text:
        parser.error(f"{arguments.text} holds no text")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    token_ids = tokenizer(text, truncation=True, max_length=arguments.tokens, return_tensors="pt").input_ids
    tensors = capture(GPT2Model.from_pretrained(MODEL), token_ids)
    dtype = getattr(torch, arguments.dtype)
    save_file({name: tensor.to(dtype) for name, tensor in tensors.items()}, arguments.output)
    print(f"Wrote {len(tensors) // 3} layers of {token_ids.shape[1]} tokens to {arguments.output}")


if __name__ == "__main__":
    main()
