"""An object that becomes a tensor when a model uses it as one."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _forwarded(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "StandIn", *others: Any) -> Any:
        return function(*_real((*others, self) if is_reflected else (self, *others)))

    return method


def _real(value: Any) -> Any:
    if isinstance(value, StandIn):
        return value.tensor()
    return type(value)([_real(item) for item in value]) if type(value) in (tuple, list) else value


class StandIn:
    """Stands for a 4-D tensor, which is built only if more than its shape, dtype and device is asked for.

    It is no subclass of `Tensor`, because checkpointing and sharding wrappers copy or cast every tensor they see.
    """

    ndim = 4

    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.built: Tensor | None = None

    def _build(self) -> Tensor:
        raise NotImplementedError

    def tensor(self) -> Tensor:
        """The same one each time, so that writes to it last."""
        if self.built is None:
            self.built = self._build()
        return self.built

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "StandIn":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "StandIn | Tensor":
        """A change of device alone is left to attention: accelerate asks for one before every layer."""
        casts = [
            isinstance(a, Tensor) or (isinstance(a, torch.dtype) and a != self.dtype) for a in (*args, *kwargs.values())
        ]
        return self.tensor().to(*args, **kwargs) if any(casts) or self.built is not None else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return function(*_real(args), **{name: _real(value) for name, value in (kwargs or {}).items()})

    __getitem__, __setitem__ = _forwarded(operator.getitem), _forwarded(operator.setitem)
    __add__, __radd__ = _forwarded(operator.add), _forwarded(operator.add, is_reflected=True)
    __sub__, __rsub__ = _forwarded(operator.sub), _forwarded(operator.sub, is_reflected=True)
    __mul__, __rmul__ = _forwarded(operator.mul), _forwarded(operator.mul, is_reflected=True)
    __truediv__, __neg__ = _forwarded(operator.truediv), _forwarded(operator.neg)
    __eq__, __ne__ = _forwarded(operator.eq), _forwarded(operator.ne)
    __lt__, __le__ = _forwarded(operator.lt), _forwarded(operator.le)
    __gt__, __ge__ = _forwarded(operator.gt), _forwarded(operator.ge)
    __hash__ = object.__hash__
