"""A sample of the behaviour tests in Triton's interpreter, which must be chosen before Triton is imported.

`TRITON_INTERPRET=1 pytest -k triton` runs all of them, in hours.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", minversion="3.6")

SAMPLE = [
    *(f"test_triton.py::test_a_seeded_sample_of_calls[cpu-triton-{seed}]" for seed in (0, 1, 2, 4)),
    "test_triton.py::test_the_lists_hold_just_the_visible_tiles[cpu-triton-(48, 20)]",
    "test_triton.py::test_a_large_pattern_is_drawn_in_pieces_and_run_in_slabs[cpu-triton-float32]",
    "test_triton.py::test_a_large_pattern_is_drawn_only_within_reach[cpu-triton-float32-spans]",
    "test_triton.py::test_oblong_and_narrow_tiles[cpu-triton-float32-sm_90]",
    "test_triton.py::test_both_passes_find_the_same_huge_float32_scores[cpu-triton-float32]",
    "test_triton.py::test_a_frozen_mask_is_planned_once[cpu-triton]",
    "test_triton.py::test_a_head_size_that_no_native_kernel_differentiates[cpu-triton]",
    "test_triton.py::test_it_does_not_read_another_back_ends_lse_parts[cpu-triton]",
    "test_triton.py::test_the_tokens_that_an_audit_marks_are_nan[cpu-triton]",
    "test_documents.py::test_each_row_has_its_own[cpu-triton-True]",
    "test_other_gpus.py::test_native_kernels_pass_the_self_check[cpu-triton-paged]",
    "test_huge_scores.py::test_chunks[cpu-triton--13000000.0]",
    "test_huge_scores.py::test_chunks_whose_backward_pass_falls_back[cpu-triton-[1, 102, 197]-11000.0]",
    "test_peaked_gradients.py::test_a_sink_whose_terms_cancel[cpu-triton-600-64]",
    "test_peaked_gradients.py::test_chunks[cpu-triton-sink+12-True]",
    "test_peaked_gradients.py::test_options[cpu-triton-float32]",
]


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="they run in this process")
def test_a_sample_of_behaviour():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *SAMPLE]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in", done.stdout, re.MULTILINE), done.stdout
