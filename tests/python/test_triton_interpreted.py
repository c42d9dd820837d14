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
]


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="they run in this process")
def test_a_sample_of_behaviour():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *SAMPLE]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in", done.stdout, re.MULTILINE), done.stdout
