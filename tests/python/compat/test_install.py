"""Each case is a process of its own, because imports cannot be undone."""

import os
import subprocess
import sys
from textwrap import dedent

import pytest

import spanattn
from spanattn import compat
from spanattn.cli import main

IMPORTS = """
import flash_attn.bert_padding
import flash_attn_interface, flash_mla
from flash_attn.flash_attn_interface import _flash_attn_varlen_forward
from sageattention import sageattn
from sageattention.core import sageattn_varlen
from magi_attention.functional import flex_flash_attn_func
from spanattn.compat import flash_attn as two, flash_attn_interface as three, flash_mla as mla, magi

assert (flash_attn, flash_attn_interface, flash_mla) == (two, three, mla)
assert flash_attn.bert_padding.__name__ == "spanattn.compat.flash_attn.bert_padding"
assert _flash_attn_varlen_forward.__module__.startswith("spanattn")
assert sageattn.__module__ == sageattn_varlen.__module__ == "spanattn.compat.sageattention"
assert flex_flash_attn_func is magi.flex_flash_attn_func
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python where another flash_attn is installed, and `script.py` holds the given text."""
    (site := tmp_path / "site").mkdir()
    (site / "flash_attn.py").write_text("is_upstream = True")
    path = os.pathsep.join([str(site), os.path.dirname(spanattn.__path__[0]), os.environ.get("PYTHONPATH", "")])

    def run(text, *arguments):
        (tmp_path / "script.py").write_text(text)
        command, environment = [sys.executable, *arguments], {**os.environ, "PYTHONPATH": path}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_install_serves_the_imports_and_leaves_transformers_and_diffusers_working(python):
    after = "from transformers import LlamaModel\nfrom diffusers import WanTransformer3DModel\n"
    twice = "import spanattn.compat\nspanattn.compat.install()\nspanattn.compat.install()\n"
    result = python(twice + IMPORTS + after, "script.py")
    assert result.returncode == 0, result.stderr


def test_nothing_is_shadowed_or_imported_unasked(python):
    script = """
    import importlib.util, sys
    from spanattn.compat import colossalai, diffusers, flash_attn, flash_mla, lightx2v, magi, sdpa, transformers
    assert not {"colossalai", "diffusers", "transformers"} & sys.modules.keys()
    assert importlib.util.find_spec("flash_mla") is None
    from flash_attn import is_upstream
    """
    result = python(dedent(script), "script.py")
    assert result.returncode == 0, result.stderr


def test_install_refuses_to_come_too_late(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_mla", os)
    with pytest.raises(RuntimeError, match="flash_mla is already imported"):
        compat.install()
    assert str(compat.ALIASES) not in sys.path


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]], ids=["script", "module"])
def test_run_passes_arguments_and_status_and_reaches_children(python, program):
    ending = """
    import subprocess, sys
    child = [sys.executable, "-c", "import flash_attn; print(flash_attn.__name__)"]
    print(__name__, sys.argv[1:], subprocess.check_output(child, text=True), end="")
    sys.exit(7)
    """
    result = python(IMPORTS + dedent(ending), "-m", "spanattn", "run", *program, "--help", "-m", "a b")
    assert result.stdout == "__main__ ['--help', '-m', 'a b'] spanattn.compat.flash_attn\n", result.stderr
    assert result.returncode == 7


def test_run_needs_a_script(capsys):
    assert main(["run"]) == 2
    assert "name a script" in capsys.readouterr().err
