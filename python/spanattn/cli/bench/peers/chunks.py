"""Peers on keys in chunks: a kernel that returns `lse` for each, merged in float32 as ring libraries do."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from spanattn.cli.bench.peers.limits import refuse_if, require_half_on_gpu
from spanattn.cli.bench.problem import Contender, Problem, Unsupported

# From q, k and v: out, and lse as `[batch, heads, tokens]`.
WithLse = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def cudnn(problem: Problem) -> Contender:
    require_half_on_gpu(problem)
    return _merged(problem, _of_pytorch(torch.ops.aten._scaled_dot_product_cudnn_attention, None, True))


def flash(problem: Problem) -> Contender:
    require_half_on_gpu(problem)
    return _merged(problem, _of_pytorch(torch.ops.aten._scaled_dot_product_flash_attention))


def on_cpu(problem: Problem) -> Contender:
    refuse_if(not problem.q.is_cpu, "its kernels for these inputs are timed as cudnn and fa2")
    return _merged(problem, _of_pytorch(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu))


def flash_attention(module_name: str, problem: Problem) -> Contender:
    require_half_on_gpu(problem)
    function = importlib.import_module(module_name).flash_attn_func
    return _merged(problem, lambda q, k, v: function(q, k, v, return_attn_probs=True)[:2])


def untimed(problem: Problem) -> Contender:
    raise Unsupported("is not timed on keys in chunks")


def _of_pytorch(operator: Callable[..., tuple[Tensor, ...]], *arguments: object) -> WithLse:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = operator(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *arguments)
        return out.transpose(1, 2), lse.flatten(2)

    return attend


def _merged(problem: Problem, attend: WithLse) -> Contender:
    first, *others = zip(*problem.key_chunks(), strict=True)

    def call() -> Tensor:
        out, lse = attend(problem.q, *first)
        out = out.float()
        for k, v in others:
            chunk_out, chunk_lse = attend(problem.q, k, v)
            out.lerp_(chunk_out.float(), (chunk_lse - lse).sigmoid().mT[..., None])
            lse = lse.logaddexp(chunk_lse)
        return out.to(problem.q.dtype)

    return Contender(call)
