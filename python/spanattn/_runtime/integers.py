"""Lists and tensors of integers, as the library takes them."""

from torch import Tensor

from spanattn.masks import Values, _integers
from spanattn.masks._placement import as_index


def read_integers(name: str, values: Values, dimensions: int, layout: str) -> Tensor:
    """As int32 or int64, wherever they lie."""
    tensor = _integers(name, values)
    if tensor.dim() != dimensions:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {layout}")
    return as_index(tensor)
