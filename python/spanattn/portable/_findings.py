"""The library's rules for integers, in its words, as tensors that say where each rule is broken."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# A fault's numbers are its rule and its argument, as places in these, and its index, value, other and limit.
FAULT_SIZE = 6
_RULES = {
    "none": "",
    "outside": "{name}[{index}] is {value}; it must lie between 0 and {what}{limit}",
    "decreases": "{name}[{index}] is {value} after {other}; cumulative lengths must not decrease",
    "not from zero": "{name}[{index}] is {value}; offsets must start at 0: prepend the 0, or slice the tensors to "
    "leave out their first tokens",
    "bad range": "{name}[{index}] is [{value}, {other}); it needs 0 <= begin <= end <= {limit}",
    "no room": "sequence {index} needs {value} slots{padding}, but its capacity in {name} is {limit}",
    "no page": "page_table[{index}, {other}] is {value} and is in use; {name} has pages 0 to {last}",
    "no position": "{name}[{index}] is {value} and {other} tokens turn from there, but rotary_cos has {limit} "
    "positions",
    "no key": "{name} lists {value} for query {index} of batch row {other}, but there are {limit} keys; an unused "
    "entry is negative",
}
_LIMIT_OF = {
    **dict.fromkeys(("cu_seqlens_q", "q_lens"), "the number of queries, "),
    **dict.fromkeys(("cu_seqlens_k", "k_lens"), "the number of keys, "),
    **dict.fromkeys(("first_slots", "lengths"), "a sequence's capacity, "),
    "cu_seqlens": "the number of new tokens, ",
    **dict.fromkeys(("q_ranges", "k_ranges", "kinds", "positions", "k", "k_cache", "indices"), ""),
}


class Finding(NamedTuple):
    """Its tensors are vectors of one length. In a matrix `other` is the column."""

    rule: str
    name: str
    is_bad: Tensor
    limit: int
    value: Tensor
    other: Tensor | None = None


def outside(name: str, values: Tensor, limit: int) -> Finding:
    return Finding("outside", name, (values < 0) | (values > limit), limit, values)


def of_offsets(name: str, offsets: Tensor, limit: int, starts_at_zero: bool = False) -> list[Finding]:
    floors = pad(rising(offsets, limit)[:-1], (1, 0))
    findings = [outside(name, offsets, limit), Finding("decreases", name, offsets < floors, limit, offsets, floors)]
    if starts_at_zero:
        is_first = torch.arange(len(offsets), device=offsets.device) == 0
        findings.insert(0, Finding("not from zero", name, is_first & (offsets != 0), limit, offsets))
    return findings


def rising(offsets: Tensor, limit: int) -> Tensor:
    """As every back end reads them."""
    return offsets.long().clamp(0, limit).cummax(0).values


def of_slots(cache_name: str, first_slots: Tensor | None, keys: Tensor, capacity: int) -> tuple[list[Finding], Tensor]:
    """Whether each sequence has room for its `keys`. Also returns the first slots, clamped."""
    first = torch.zeros_like(keys) if first_slots is None else first_slots.long().clamp(0, capacity)
    findings = [] if first_slots is None else [outside("first_slots", first_slots, capacity)]
    return [*findings, Finding("no room", cache_name, keys > capacity - first, capacity, keys, first)], first


def of_pages(cache_name: str, cache: Tensor, table: Tensor, begin: Tensor, end: Tensor) -> Finding:
    """Each sequence uses its slots from `begin` to `end`."""
    count, size = cache.shape[:2]
    slot, begin, end = torch.arange(table.shape[1], device=table.device) * size, begin[:, None], end[:, None]
    is_used = (begin < end) & (slot < end) & (slot + size > begin)
    return Finding("no page", cache_name, is_used & ((table < 0) | (table >= count)), count, table)


def any_of(findings: Sequence[Finding]) -> Tensor:
    """For each index, whether it breaks one of the rules."""
    return torch.stack([bad.any(1) if bad.dim() == 2 else bad for _, _, bad, *_ in findings]).any(0)


def first_fault(findings: Sequence[Finding]) -> Tensor | None:
    """The numbers of the first finding's first fault, whose rule is 0 if there is none."""
    first = None
    for rule, name, is_bad, limit, value, other in reversed(findings):
        if not is_bad.numel():
            continue
        found, at = is_bad.flatten().max(0, keepdim=True)
        if is_bad.dim() == 2:
            index, other = at // is_bad.shape[1], at % is_bad.shape[1]
        else:
            index, other = at, at if other is None else other[at]
        rule_code, name_code = found * list(_RULES).index(rule), torch.full_like(at, list(_LIMIT_OF).index(name))
        # Of one dtype, or each would be copied by a launch of its own.
        fault = torch.cat(
            [rule_code, name_code, index, value.take(at).long(), other.long(), torch.full_like(at, limit)]
        )
        first = fault if first is None else torch.where(found, fault, first)
    return first


def describe(fault: Sequence[int]) -> str:
    rule, name_code, index, value, other, limit = fault
    name, what = list(_LIMIT_OF.items())[name_code]
    padding = f" from first_slots[] = {other}" if other > 0 else ""
    return list(_RULES.values())[rule].format(
        name=name, index=index, value=value, other=other, limit=limit, last=limit - 1, what=what, padding=padding
    )
