"""Small ragged calls of every sm90 kernel and planner kernel, for compute-sanitizer (see docs/development.md)."""

import itertools

import torch

import spanattn
from spanattn import masks


def cases(queries, keys):
    def tensor(values):
        return torch.tensor(values, device="cuda")

    ranges = [torch.randint(-9, size + 9, (40, 2), device="cuda").sort().values for size in (queries, keys)]
    keep = torch.rand(2, -(-queries // 48), -(-keys // 80), device="cuda") < 0.5
    yield None
    yield masks.window(70, 3) & masks.padded(tensor([queries - 2]), tensor([keys + 5]))
    yield masks.packed(tensor([1, 1, 9, queries]), tensor([0, 2, 2, keys])) & masks.causal()
    yield masks.packed(tensor([0, 5, queries - 1]), tensor([3, 7, keys])) & (
        masks.spans(*ranges) | masks.blocks(keep, (48, 80))
    )


def main():
    shapes = [
        (queries, keys, *sizes)
        for queries, keys in ((13, 9), (205, 331))
        for sizes in ((20, 3), (128, 128), (192, 128), (256, 250))
    ]
    calls = 0
    for (queries, keys, size, value_size), dtype in zip(
        [*shapes, (2055, 2049, 128, 128)], itertools.cycle((torch.bfloat16, torch.float16, torch.bfloat16))
    ):
        q, k, v = (
            torch.randn(n, heads, d, device="cuda").to(dtype).requires_grad_(size <= 128)
            for n, heads, d in ((queries, 2, size), (keys, 1, size), (keys, 1, value_size))
        )
        # The huge scale sends jobs round again.
        for mask, options in itertools.product(cases(queries, keys), ({}, {"scale": -1e7, "out_dtype": torch.float32})):
            out, _ = spanattn.attention(q, k, v, mask, return_lse=True, backend="sm90", **options)
            assert out.isfinite().all()
            if out.requires_grad:
                torch.autograd.grad(out, (q, k, v), torch.randn_like(out))
            calls += 1
    print(calls, "calls")


if __name__ == "__main__":
    main()
