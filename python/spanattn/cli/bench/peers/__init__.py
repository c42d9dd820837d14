"""The other implementations of attention that the benchmark times."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from spanattn.cli.bench.patterns import Listed
from spanattn.cli.bench.peers import chunks, external, flex, pytorch
from spanattn.cli.bench.problem import Contender, Problem, Unsupported


@dataclass(frozen=True)
class Peer:
    name: str
    title: str
    function: str  # what must import, by its dotted name
    prepare: Callable[[Problem], Contender]  # raises Unsupported
    in_chunks: Callable[[Problem], Contender] = chunks.untimed
    reads_caches: bool = False

    @property
    def in_pytorch(self) -> bool:
        return self.function.startswith("torch.")

    def preparer_of(self, problem: Problem) -> Callable[[Problem], Contender]:
        if not self.reads_caches and (problem.stored is not None or isinstance(problem.pattern, Listed)):
            return _untimed_on_caches
        return self.in_chunks if problem.chunks > 1 else self.prepare

    def missing(self) -> str | None:
        """Why it does not import, if it does not."""
        module, _, name = self.function.rpartition(".")
        try:
            getattr(importlib.import_module(module), name)
        except Exception as error:  # a build for another torch fails in many ways
            return str(error).partition("\n")[0]
        return None


def _untimed_on_caches(problem: Problem) -> Contender:
    raise Unsupported("is not timed on paged, 8-bit or listed keys")


_SDPA = "torch.nn.functional.scaled_dot_product_attention"

PEERS = (
    Peer("cudnn", "PyTorch's cuDNN attention", _SDPA, pytorch.cudnn, chunks.cudnn),
    Peer("fa2", "PyTorch's FlashAttention-2", _SDPA, pytorch.flash, chunks.flash),
    Peer("flex", "PyTorch's FlexAttention", "torch.nn.attention.flex_attention.flex_attention", flex.flex),
    Peer("sdpa", "PyTorch's own choice, for the CPU and float32", _SDPA, pytorch.own_choice, chunks.on_cpu),
    Peer(
        "flash_attn",
        "FlashAttention-2",
        "flash_attn.flash_attn_func",
        external.flash_attention_2,
        partial(chunks.flash_attention, "flash_attn"),
    ),
    Peer(
        "fa3",
        "FlashAttention-3",
        "flash_attn_interface.flash_attn_func",
        external.flash_attention_3,
        partial(chunks.flash_attention, "flash_attn_interface"),
    ),
    Peer("fa4", "FlashAttention-4", "flash_attn.cute.flash_attn_func", external.flash_attention_4),
    Peer("magi", "MagiAttention", "magi_attention.functional.flex_flash_attn_func", external.magi),
    Peer("flash_mla", "FlashMLA", "flash_mla.flash_mla_with_kvcache", external.flash_mla, reads_caches=True),
)
