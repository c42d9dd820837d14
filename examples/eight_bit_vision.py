"""How far 8-bit attention moves the output of DINOv2-small, beside how far bfloat16 does. It needs a GPU.

python examples/eight_bit_vision.py photograph.jpg
"""

import sys

import torch
from matplotlib.image import imread
from torch.nn.functional import cosine_similarity, interpolate
from transformers import AutoModel

import spanattn.compat.transformers

SIDE = 1036  # 5,477 tokens; with fewer than 4,096 the call would stay in 16 bits


@torch.no_grad()
def features(pixels: torch.Tensor, attention: str, dtype: torch.dtype) -> torch.Tensor:
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation=attention, dtype=dtype).cuda()
    tokens: torch.Tensor = model(pixels.to(dtype)).last_hidden_state[0].float()
    return tokens


def main(path: str) -> None:
    spanattn.compat.transformers.register()
    image = torch.tensor(imread(path), device="cuda")[..., :3].permute(2, 0, 1)[None]
    pixels = (interpolate(image / image.max(), (SIDE, SIDE), mode="bicubic") - 0.45) / 0.225
    exact = features(pixels, "eager", torch.float32)
    for attention in ("spanattn", "spanattn_8bit"):
        got = features(pixels, attention, torch.bfloat16)
        error, similarity = (got - exact).norm() / exact.norm(), cosine_similarity(got, exact)
        print(
            f"{attention}: relative L2 error {error:.3f} against float32; "
            f"cosine {similarity[0]:.4f} for the class token, and {similarity.mean():.4f} over all tokens"
        )


if __name__ == "__main__":
    main(sys.argv[1])
