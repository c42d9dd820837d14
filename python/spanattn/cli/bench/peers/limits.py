"""What peers commonly cannot do."""

import torch

from spanattn.cli.bench.patterns import Band, Ragged
from spanattn.cli.bench.problem import Problem, Unsupported


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise Unsupported(reason)


def is_half_on_gpu(problem: Problem) -> bool:
    return problem.q.is_cuda and problem.q.dtype in (torch.bfloat16, torch.float16)


def require_half_on_gpu(problem: Problem) -> None:
    refuse_if(not is_half_on_gpu(problem), "needs bfloat16 or float16 on a GPU")


def require_one_length(problem: Problem) -> None:
    refuse_if(isinstance(problem.pattern, Ragged), "is not timed on a cache with a length for each row")


def require_band(problem: Problem) -> Band:
    require_one_length(problem)
    if not isinstance(problem.pattern, Band):
        raise Unsupported("takes no block map or dense mask")
    return problem.pattern
