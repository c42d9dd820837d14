"""Runs the Python blocks of the README and the docs on the CPU. A page's blocks are one program."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def program_of(markdown):
    """The blocks alone, each line at its number in the page, so that a traceback points into the page."""
    program = ""
    for block in BLOCK.finditer(markdown):
        program += "\n" * (markdown.count("\n", 0, block.start(2)) - program.count("\n"))
        program += "".join(line.removeprefix(block[1]) for line in block[2].splitlines(keepends=True))
    return program


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.name)
def test_examples_run(page, tmp_path):
    markdown = page.read_text()
    assert len(BLOCK.findall(markdown)) == markdown.count("```python"), "a block's fences are malformed"
    script = tmp_path / page.name
    script.write_text(program_of(markdown))
    # A process of its own, because a GPU cannot be hidden from one that has seen it.
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_blocks_keep_their_line_numbers():
    markdown = "text\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  if a:\n      b = 2\n  ```\n"
    assert program_of(markdown) == "\n\na = 1\n" + "\n" * 6 + "if a:\n    b = 2\n"
