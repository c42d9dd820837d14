"""Exact attention for any mask, at the speed of dense attention."""

from spanattn import distributed, masks
from spanattn._append import append
from spanattn._attention import attention
from spanattn._chunked import chunked_attention
from spanattn._faults import check
from spanattn._introspection import Backend, Explanation, backends, explain
from spanattn._merge import merge
from spanattn._native.library import library as _library

__all__ = [
    "Backend",
    "Explanation",
    "__version__",
    "append",
    "attention",
    "backends",
    "check",
    "chunked_attention",
    "distributed",
    "explain",
    "masks",
    "merge",
]

__version__: str = _library.spanattn_version().decode()
