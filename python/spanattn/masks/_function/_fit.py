"""Bands and documents in the place of bits, which kernels test faster."""

from ctypes import byref

import torch
from torch.nn.functional import pad

from spanattn._runtime import abi
from spanattn._runtime.library import check, library
from spanattn.masks._geometry import Extent, Geometry
from spanattn.masks._native_mask import native_mask
from spanattn.masks._terms import BAND, BITS, DOCUMENTS, TOP_LEFT, UNBOUNDED, Term


def plainest(bits: Term, extent: Extent) -> list[Term]:
    """Terms whose intersection has the same cells. All tensors lie on the host."""
    ids = torch.empty(extent.batch, extent.queries, dtype=torch.int32, device="cpu")
    fit, native = abi.Fit(ids=ids.data_ptr()), native_mask(Geometry(program=(bits,)))
    check(library.spanattn_fit_bits(native.terms, abi.Extent(*extent), byref(fit)))
    band = Term(BAND, (max(fit.lower, -UNBOUNDED), min(fit.upper, UNBOUNDED), TOP_LEFT))
    if fit.kind != DOCUMENTS:
        return [band, bits] if fit.kind == BITS else [band]
    # A document's id is its first token.
    offsets = pad(ids[0].unique_consecutive(), (0, 1), value=extent.queries) if extent.batch == 1 else None
    return [band, Term(DOCUMENTS, tensors=(ids, offsets))]
