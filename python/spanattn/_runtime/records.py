"""Named tuples in code that may be compiled."""

from typing import Any, NamedTuple, TypeVar

Record = TypeVar("Record", bound=NamedTuple)


def replaced(record: Record, **changes: Any) -> Record:
    """`record._replace`, which torch 2.6 cannot compile."""
    kind: Any = type(record)
    result: Record = kind(*[changes.get(name, getattr(record, name)) for name in kind._fields])
    return result
