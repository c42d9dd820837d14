"""Lists of keys and 8-bit caches, with what they mean. Nothing here imports the package."""

import math

import torch

E4M3 = torch.float8_e4m3fn


def random_lists(*shape, keys, device="cpu", unused=0.2):
    """With repeats and scattered negative entries. The first query's list is empty, and the second's ends early."""
    lists = torch.randint(keys, shape, dtype=torch.int32)
    lists = torch.where(torch.rand(shape) < unused, -1 - lists % 3, lists)
    lists[..., :1, :, :] = lists[..., 1:2, :, shape[-1] // 3 :] = -1
    return lists.to(device)


def counts_of(lists, keys, heads):
    """How often each query lists each key, `[B, H, Sq, keys]`."""
    lists = lists.cpu().long().reshape(-1, *lists.shape[-3:]).transpose(1, 2)
    columns = torch.where((lists >= 0) & (lists < keys), lists, keys)
    counts = torch.zeros(*lists.shape[:3], keys + 1).scatter_add_(3, columns, torch.ones(lists.shape))
    return counts[..., :keys].repeat_interleave(heads // counts.shape[1], 1)


def as_plain(lists, keys, heads, visible=True):
    """The reference's keywords: a key that counts n times has its score raised by log(n)."""
    counts = counts_of(lists, keys, heads)
    return {"visible": (counts > 0) & visible, "bias": counts.clamp(min=1).double().log()}


def flash_mla_cache(pages, page_size, token_bytes, device="cpu", padding=0):
    """Random bytes `[pages, page size, 1, token_bytes]` with `padding` between the pages, and their bfloat16 keys."""
    channels, groups = (512, 4) if token_bytes == 656 else (448, 7)
    narrow = (torch.randn(pages, page_size, groups, channels // groups) * 32).to(E4M3)
    tail = torch.randn(pages, page_size, 64).bfloat16()
    rows, tail_bytes = narrow.view(torch.uint8).flatten(2), tail.view(torch.uint8)
    if token_bytes == 656:
        scales = (torch.rand(pages, page_size, groups) + 0.5) / 32
        data = torch.cat([rows, scales.view(torch.uint8), tail_bytes], 2).flatten(1)
    else:
        exponents = torch.randint(121, 124, (pages, page_size, 8), dtype=torch.uint8)
        exponents[..., 7] = 255
        scales = 2.0 ** (exponents[..., :7].float() - 127)
        data = torch.cat([torch.cat([rows, tail_bytes], 2).flatten(1), exponents.flatten(1)], 1)
    keys = torch.cat([(narrow.float() * scales[..., None]).flatten(2).bfloat16(), tail], 2)
    memory = torch.full((pages, math.ceil(data.shape[1] / 16) * 16 + padding), 255, dtype=torch.uint8, device=device)
    cache = memory[:, : data.shape[1]].copy_(data).unflatten(1, (page_size, 1, token_bytes))
    return cache.view(E4M3), keys[:, :, None].to(device)
