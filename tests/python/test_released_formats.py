"""What users' files and programs hold of spanattn. Add to these tables, but never change or remove an entry."""

import hashlib
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

from spanattn import masks

ROOT = Path(__file__).parents[2]
HEADER = ROOT / "tests" / "cpp" / "released" / "spanattn.h"

OPEN = 1 << 40
ROW = torch.ones(4, dtype=torch.bool)
# What an operator gets for each mask: six integers for each term.
CODES = {
    "causal": (lambda: masks.causal(), [0, 0, 0, -OPEN, 0, 0]),
    "causal_top_left": (lambda: masks.causal("top_left"), [0, 0, 0, -OPEN, 0, 1]),
    "window": (lambda: masks.window(3, None), [0, 0, 0, -3, OPEN, 0]),
    "spans": (lambda: masks.spans([[0, 1]], [[0, 1]]), [1, 3, 0b011, 0, 0, 0]),
    "spans_with_kinds": (lambda: masks.spans([[0, 1]], [[0, 1]], [1]), [1, 3, 0b111, 0, 0, 0]),
    "blocks": (lambda: masks.blocks([[1]], (16, 32)), [2, 1, 1, 16, 32, 0]),
    "neighborhood": (lambda: masks.neighborhood(300, 3), [2, 1, 1, 128, 128, 300]),
    "neighborhood_as_spans": (lambda: masks.neighborhood(200_000, 1), [1, 3, 0b011, 0, 0, 200_000]),
    "dense": (lambda: masks.dense(ROW), [3, 1, 1, 0, 0, 0]),
    "dense_frozen": (lambda: masks.dense(ROW).frozen(), [3, 1, 1, 1, 0, 0]),
    "indices": (lambda: masks.indices([[[0]]]), [8, 1, 1, 0, 0, 0]),
    "documents": (lambda: masks.documents([0]), [9, 2, 1, 0, 0, 0]),
    "function": (
        lambda: masks.from_function(lambda b, h, i, j: j % 2 == b + h, 3, 5),
        [11, 0, 0, 3, 5, 3, 0, 0, 0, -OPEN, OPEN, 1, 4, 0, 0, 0, 0, 0, 10, 2, 0b11, 0, 0, 0, 4, 0, 0, 0, 0, 0],
    ),
    "and": (lambda: masks.window(1, 2) & masks.window(3, 4), [0, 0, 0, -1, 2, 0, 0, 0, 0, -3, 4, 0, 4, 0, 0, 0, 0, 0]),
    "or": (lambda: masks.window(1, 2) | masks.window(3, 4), [0, 0, 0, -1, 2, 0, 0, 0, 0, -3, 4, 0, 5, 0, 0, 0, 0, 0]),
    "packed": (lambda: masks.packed([0, 4]), [6, 2, 0b11, 1, 0, 0]),
    "padded": (lambda: masks.padded([4]), [7, 2, 0b11, 2, 0, 0]),
    "padded_keys": (lambda: masks.padded(k_lens=[4]), [7, 2, 0b10, 1, 0, 0]),
}

OPTIONS = (
    "SymInt[] mask_code, Tensor[] mask_tensors, Tensor? bias, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? dropout_seed, float? scale, float softcap, float dropout_p, bool deterministic, ScalarType? out_dtype, "
    "str? backend, Tensor? scale_tensor=None"
)
BACKWARD = "Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor lse_parts, bool[] wanted"
QKV = "Tensor q, Tensor k, Tensor v"
CACHE_SCALES = "Tensor? k_scale=None, Tensor? v_scale=None"
LATER = f"str precision='full', {CACHE_SCALES}, str cache_layout='plain'"
APPENDED = (
    "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor lengths, Tensor? cu_seqlens, "
    "Tensor? page_table, Tensor? first_slots, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? positions, Tensor? q, "
    "Tensor? cu_seqlens_q, bool interleaved, bool queries_share_position"
)
SCHEMAS = [
    # 0.1.0
    f"attention({QKV}, {OPTIONS}) -> (Tensor, Tensor, Tensor)",
    f"attention_backward({BACKWARD}, {QKV}, {OPTIONS}) -> Tensor[]",
    f"paged_attention({QKV}, Tensor? page_table, Tensor? first_slots, {OPTIONS}) -> (Tensor, Tensor)",
    f"append({APPENDED}) -> (Tensor, Tensor)",
    "merge(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    "neighborhood(SymInt tokens, SymInt frames, float[]? coefficient, float min_width) -> Tensor",
    # Since then
    f"attention({QKV}, {OPTIONS}, {LATER}) -> (Tensor, Tensor, Tensor)",
    f"attention_backward({BACKWARD}, {QKV}, {OPTIONS}, *, Tensor? out_residual=None, Tensor? weight_excess=None, "
    f"{LATER}) -> Tensor[]",
    f"paged_attention({QKV}, Tensor? page_table, Tensor? first_slots, {OPTIONS}, {LATER}) -> (Tensor, Tensor)",
    f"recorded_attention({QKV}, {OPTIONS}, {LATER}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "neighborhood_spans(SymInt tokens, SymInt frames, float[]? coefficient, float min_width) -> Tensor",
    "radial(SymInt tokens, SymInt frames) -> Tensor",
    "top_blocks(Tensor q, Tensor k, float share, SymInt block_queries, SymInt block_keys) -> Tensor",
    "snapshot(Tensor tensor) -> Tensor",
    f"append({APPENDED}, {CACHE_SCALES}) -> (Tensor, Tensor)",
    f"attention_with_max_scores({QKV}, SymInt[] mask_code, Tensor[] mask_tensors, float? scale) "
    "-> (Tensor, Tensor, Tensor)",
]


@pytest.mark.parametrize("name", CODES)
def test_the_integers_of_a_mask(name):
    build, code = CODES[name]
    assert build()._encoded()[0] == code


def test_a_mask_as_an_input_of_a_program():
    spec = pytree.treespec_dumps(pytree.tree_structure(masks.packed(torch.tensor([0, 4]))))
    assert '"type": "spanattn.masks.Mask", "context": "[[6, 2, 3, 1, 0, 0], [0, 0]]"' in spec


def test_operators_take_every_call_that_they_ever_took():
    pinned = [torch._C.parse_schema(f"spanattn::{schema}") for schema in SCHEMAS]
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("spanattn::")]
    today = {name: torch._C._get_schema(name, "") for name in names}
    for schema in pinned:
        assert today[schema.name].is_backward_compatible_with(schema), f"{today[schema.name]} was {schema}"
    assert [str(schema) for schema in today.values() if schema not in pinned] == [], "add these to SCHEMAS"


def test_the_released_header_is_unchanged():
    assert (
        hashlib.sha256(HEADER.read_bytes()).hexdigest()
        == "0cf9074763d1023e5192f9a4a3789e9794acb4597e908dc7052b3bd64bef3b9f"
    )


def test_todays_header_has_all_that_the_released_one_has():
    text = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    claims = [f"{name} == OLD_{name}" for name in re.findall(r"(SPANATTN_\w+) (?:= )?\d", text)]
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, flags=re.DOTALL):
        fields = re.findall(r"(\w+)(?:\[\d+\])?;", body)
        claims.append(f"sizeof({name}) {'>=' if fields[0] == 'size' else '=='} sizeof(OLD_{name})")
        for field in fields:
            claims.append(f"offsetof({name}, {field}) == offsetof(OLD_{name}, {field})")
            claims.append(f"sizeof((({name}*)0)->{field}) == sizeof(((OLD_{name}*)0)->{field})")
    # A compiler refuses a second declaration of a function, unless it has the same types.
    functions = re.findall(r"^SPANATTN_API [^;]*;", text, flags=re.MULTILINE)
    assert (len(claims), len(functions)) == (281, 17)
    source = [
        "#include <spanattn/spanattn.h>",
        re.sub(r"\b(?=spanattn_|SPANATTN_)", "OLD_", text),
        *functions,
        *(f'_Static_assert({claim}, "{claim}");' for claim in claims),
    ]
    command = ["cc", "-std=c11", "-fsyntax-only", f"-I{ROOT}/include", "-xc", "-"]
    compiled = subprocess.run(command, input="\n".join(source), text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
