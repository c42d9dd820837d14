"""Exact attention for any mask, at the speed of dense attention."""

from spanattn import distributed, masks
from spanattn._api.append import append
from spanattn._api.attention import attention
from spanattn._api.check import check
from spanattn._api.chunked import chunked_attention
from spanattn._api.introspection import Backend, Explanation, backends, explain
from spanattn._api.merge import merge
from spanattn._runtime.library import library as _library
from spanattn.compat import _provider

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

_provider.register()
