"""Small ragged calls of a GPU back end's kernels, for compute-sanitizer (see tests/README.md).

The first argument is the back end. Any more choose groups by their numbers, so that a slow tool can run many at once.
"""

import itertools
import sys
from functools import partial

import torch

import spanattn
from spanattn import masks
from spanattn.masks import _lenient
from stored_keys import flash_mla_cache


def cases(queries, keys):
    def tensor(values):
        return torch.tensor(values, device="cuda")

    ranges = [torch.randint(-9, size + 9, (40, 2), device="cuda").sort().values for size in (queries, keys)]
    keep = torch.rand(2, -(-queries // 48), -(-keys // 80), device="cuda") < 0.5
    yield None
    yield masks.window(70, 3) & masks.padded(tensor([queries - 2]), tensor([keys + 5]))
    yield _lenient.packed(tensor([1, 1, 9, queries]), tensor([0, 2, 2, keys])) & masks.causal()
    yield _lenient.packed(tensor([0, 5, queries - 1]), tensor([3, 7, keys])) & (
        masks.spans(*ranges) | masks.blocks(keep, (48, 80))
    )
    yield masks.dense(torch.randn(queries, keys, device="cuda").relu().log())
    stripes = masks.from_function(lambda b, h, i, j: (i + j) % 3 > h, queries, keys, heads=2)
    yield stripes | masks.documents(torch.arange(keys, device="cuda") // 50) if queries == keys else stripes


def option_sets(queries, keys):
    yield {}
    yield {"scale": -1e7, "out_dtype": torch.float32, "deterministic": True}  # the scale sends jobs round again
    bias, sinks = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((queries, keys), (2,)))
    yield {"bias": bias, "sinks": sinks, "softcap": 3.0, "alibi_slopes": [0.1, 0.2], "dropout_p": 0.2}


def run_sole_options():
    """With one key head, so that the backward passes are relays too."""
    bias = torch.randn(4, 400, 656, device="cuda").bfloat16()
    every = [{"bias": bias}, {"sinks": [1.0] * 4}, {"softcap": 3.0}, {"alibi_slopes": [0.1] * 4}, {"dropout_p": 0.2}]
    for size, options in itertools.product((40, 128, 256), every):
        q, k = (torch.randn(*shape, size, device="cuda").bfloat16().requires_grad_() for shape in ((400, 4), (656, 1)))
        out = spanattn.attention(q, k, k, masks.causal(), deterministic=True, backend=sys.argv[1], **options)
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out, (q, k), torch.randn_like(out)))
    return 3 * len(every)


def met_a_bad_value():
    """Some cases have them, to show that they stay inside memory."""
    try:
        spanattn.check()
    except ValueError:
        return True
    return False


def run_paged(q, k, v):
    """With pages and slots out of range, and lengths past the capacity."""
    calls = 0
    for page_size in (3, min(48, len(k))):
        count = len(k) // page_size
        pages = [tensor[: count * page_size].unflatten(0, (count, page_size)).clone() for tensor in (k, v)]
        table = torch.randint(-2, count + 2, (2, count), device="cuda")
        offsets = torch.tensor([[0, 1, len(q)], [0, len(k) + 9, 2 * len(k)]], device="cuda")
        first_slots = torch.tensor([5, -3], device="cuda")
        mask = masks.packed(*offsets) & masks.causal()
        out = spanattn.attention(q, *pages, mask, page_table=table, first_slots=first_slots, backend=sys.argv[1])
        assert met_a_bad_value()
        assert out[1:].isnan().all()
        calls += 1
    return calls


def run_stored():
    """Wide heads and 8-bit caches, under each mask, and lists with entries past the keys."""
    calls = 0
    for (queries, keys), (size, value_size) in itertools.product(
        ((3, 700), (70, 131)), ((24, 8), (256, 256), (576, 512))
    ):
        q, k = (torch.randn(n, heads, size, device="cuda").bfloat16() for n, heads in ((queries, 2), (keys, 1)))
        lists = masks.indices(torch.randint(-9, keys + 1, (queries, 1, 77), device="cuda"))
        for mask, stored in itertools.product(
            [*itertools.islice(cases(queries, keys), 4), lists], (k, k.to(torch.float8_e4m3fn))
        ):
            learns = mask is lists and stored is k and size <= 256
            for v in (stored[..., :value_size], stored[..., :value_size].clone()):
                out = spanattn.attention(q.requires_grad_(learns), stored, v, mask, backend=sys.argv[1])
                assert met_a_bad_value() or out.isfinite().all()
                if learns:
                    out.sum().backward()
                    met_a_bad_value()
                calls += 1
    return calls


def run_many():
    """Enough heads for the kernels of short sequences, and enough waves for a list of jobs."""
    calls = 0
    for lengths, size in itertools.product(([0, 3, 16, 32, 17], [9, 33, 0, 260, 131, 20]), (20, 128)):
        offsets = torch.tensor([2, *lengths * 2], device="cuda").cumsum(0)
        q, k, v = (
            torch.randn(2 * sum(lengths) + 5, 36, size, device="cuda").bfloat16().requires_grad_() for _ in range(3)
        )
        out = spanattn.attention(q, k, v, _lenient.packed(offsets) & masks.causal(), backend=sys.argv[1])
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out, (q, k, v), torch.randn_like(out)))
        calls += 1
    offsets = torch.tensor([2, *[9, 300, 0, 1260, 131] * 3], device="cuda").cumsum(0)
    for size in (80, 100, 192):  # long enough to sweep, and for the passes to run beside the main kernel
        q, k = (torch.randn(5200, heads, size, device="cuda").bfloat16().requires_grad_() for heads in (30, 15))
        out = spanattn.attention(q, k, k[..., :100], _lenient.packed(offsets) & masks.causal(), backend=sys.argv[1])
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out, (q, k), torch.randn_like(out)))
        calls += 1
    q, k = (torch.randn(20, n, 36, 128, device="cuda").bfloat16() for n in (290, 140))
    for mask in (None, masks.window(100, 0)):
        assert spanattn.attention(q, k, k, mask, backend=sys.argv[1]).isfinite().all()
        calls += 1
    return calls


def run_eight_bits():
    """Under the masks that add nothing, and under one that is chosen from the values."""
    calls = 0
    for (queries, keys), size in itertools.product(((13, 9), (205, 331), (40, 4200)), (24, 128)):
        q, k, v = (torch.randn(n, 2, size, device="cuda").bfloat16() for n in (queries, keys, keys))
        for mask in (*itertools.islice(cases(queries, keys), 4), masks.top_blocks(q, k, 0.5, (48, 80))):
            out = spanattn.attention(q, k, v, mask, precision="8bit", backend=sys.argv[1])
            assert met_a_bad_value() or out.isfinite().all()
            calls += 1
    return calls


def run_parts():
    """Chunks that merge in both passes, appending to an 8-bit cache, and FlashMLA's bytes."""
    q, k, v = (torch.randn(1, n, 2, 40, device="cuda").bfloat16().requires_grad_() for n in (205, 331, 331))
    out = spanattn.chunked_attention(q, k.split(130, 1), v.split(130, 1), masks.causal(), backend=sys.argv[1])
    out.sum().backward()
    caches = [torch.zeros(1, 333, 2, 40, device="cuda").to(torch.float8_e4m3fn) for _ in range(2)]
    spanattn.append(*caches, k.detach(), v.detach(), 2, k_scale=0.1, v_scale=0.1)
    results = [out, q.grad, k.grad, v.grad]
    for token_bytes, size in ((656, 576), (584, 512)):
        cache, _ = flash_mla_cache(12, 22, token_bytes, "cuda", padding=48)
        q = torch.randn(2, 3, 20, size, device="cuda").bfloat16()
        options = {"page_table": torch.randperm(12).view(2, 6), "cache_layout": "flash_mla", "backend": sys.argv[1]}
        for mask in (None, masks.indices(torch.randint(-9, 132, (2, 3, 1, 77), device="cuda"))):
            results.append(spanattn.attention(q, cache, cache[..., :512], mask, **options))
    assert all(result.isfinite().all() for result in results)
    return 6


def run_shape(shape, dtype):
    queries, keys, size, value_size = shape
    q, k, v = (
        torch.randn(n, heads, d, device="cuda").to(dtype).requires_grad_()
        for n, heads, d in ((queries, 2, size), (keys, 1, size), (keys, 1, value_size))
    )
    calls = 0
    for mask, options in itertools.product(cases(queries, keys), option_sets(queries, keys)):
        out, _ = spanattn.attention(q, k, v, mask, return_lse=True, backend=sys.argv[1], **options)
        is_bad = met_a_bad_value()
        assert is_bad or out.isfinite().all()
        out.backward(torch.randn_like(out))
        assert met_a_bad_value() == is_bad
        calls += 1
    return calls + run_paged(*(tensor.detach() for tensor in (q, k, v)))


def main():
    shapes = [
        (queries, keys, *sizes)
        for queries, keys in ((13, 9), (205, 331))
        for sizes in ((20, 3), (76, 96), (128, 128), (192, 128), (256, 250))
    ]
    shapes.append((131, 131, 64, 64))
    shapes.append((2055, 2049, 128, 128))  # long enough for clusters
    shapes += [(13, 4200, 128, 128), (40, 4200, 20, 131)]  # whose keys are cut
    dtypes = itertools.cycle((torch.bfloat16, torch.float16, torch.bfloat16))
    groups = [run_stored, run_many, run_eight_bits, run_parts, run_sole_options]
    groups += [partial(run_shape, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=False)]
    for number in [int(n) for n in sys.argv[2:]] or range(len(groups)):
        torch.manual_seed(number)
        print(f"group {number}: {groups[number]()} calls", flush=True)


if __name__ == "__main__":
    main()
