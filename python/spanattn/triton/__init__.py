"""The back end of Triton kernels; README.md describes it. Importing this package imports Triton."""

from spanattn.triton._passes import Problem, backward, forward, forward_tile

__all__ = ["Problem", "backward", "forward", "forward_tile"]
