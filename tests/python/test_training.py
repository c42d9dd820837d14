"""The example that trains a GPT, which fails if its loss leaves the curve of PyTorch's attention."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_gpt.py"


@pytest.mark.parametrize(
    "arguments", ["--device cpu --steps 40 --batch 2 --tokens 64", pytest.param("--device cuda", marks=pytest.mark.gpu)]
)
def test_a_gpt_learns_as_on_pytorchs_attention(arguments):
    lines = subprocess.check_output([sys.executable, EXAMPLE, *arguments.split()], text=True).splitlines()
    first, last = (float(line.split()[2]) for line in (lines[1], lines[-2]))
    assert last < 0.7 * first
