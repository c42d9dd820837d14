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
from flash_attn_3.flash_attn_interface import flash_attn_varlen_func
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
    from spanattn.compat import colossalai, comfyui, diffusers, flash_attn, flash_mla, lightx2v, magi, sdpa
    from spanattn.compat import transformers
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


def test_under_run_the_hosts_find_distributions_and_use_them(python):
    script = """
    from importlib.metadata import version
    from unittest import mock

    import flash_attn, torch, transformers.utils.import_utils as checks
    from diffusers.models.attention_dispatch import _wrapped_flash_attn_3, attention_backend, dispatch_attention_fn

    assert version("flash-attn") == flash_attn.__version__
    with mock.patch.object(checks, "is_torch_cuda_available"):
        assert checks.is_flash_attn_2_available() and checks.is_flash_attn_3_available()
    _wrapped_flash_attn_3.register_kernel("cpu", _wrapped_flash_attn_3._init_fn)  # it has one only for GPUs
    qkv = torch.randn(3, 2, 20, 2, 64)
    for name in ("flash", "flash_varlen", "_flash_3", "_flash_varlen_3", "sage", "sage_varlen"):
        with attention_backend(name):
            out = dispatch_attention_fn(*qkv)
        torch.testing.assert_close(out, dispatch_attention_fn(*qkv), msg=name)
    """
    result = python(dedent(script), "-m", "spanattn", "run", "script.py")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("first", ["torch", "spanattn", "spanattn.compat.transformers", "transformers.modeling_utils"])
def test_run_switches_pytorch_and_transformers(python, first):
    script = f"""
    import {first}
    import torch
    assert torch.nn.attention.current_flash_attention_impl() == "spanattn"
    """
    models = """
    from transformers import AutoModelForCausalLM, LlamaConfig
    sizes = dict(vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    ours = AutoModelForCausalLM.from_config(LlamaConfig(**sizes))
    eager = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), attn_implementation="eager")
    assert (ours.config._attn_implementation, eager.config._attn_implementation) == ("spanattn", "eager")
    ours.load_state_dict(eager.state_dict())
    torch.testing.assert_close(*(model(torch.arange(9)[None]).logits for model in (ours, eager)))
    """
    result = python(dedent(script + models * ("transformers" in first)), "-m", "spanattn", "run", "script.py")
    assert (result.returncode, result.stderr) == (0, "")


LOADS_PLUG_INS = """
from importlib.metadata import entry_points
for point in entry_points(group="lightx2v.platform_plugins"):
    point.load()()
"""


@pytest.mark.parametrize("has_plug_ins", [True, False])
def test_lightx2v_finds_us_without_any_code(python, tmp_path, has_plug_ins):
    """LightX2V is not published as a package. These files start up in the order that it does."""
    files = {
        "sitecustomize.py": "has_run = True",
        "lightx2v_platform/registry_factory.py": "PLATFORM_ATTN_WEIGHT_REGISTER = {}",
        "lightx2v/__init__.py": LOADS_PLUG_INS * has_plug_ins + "import lightx2v.common.ops.attn",
        "lightx2v/utils/registry_factory.py": """
            from lightx2v_platform.registry_factory import PLATFORM_ATTN_WEIGHT_REGISTER
            ATTN_WEIGHT_REGISTER, SPARSE_OPERATOR_REGISTER = dict(PLATFORM_ATTN_WEIGHT_REGISTER), {}""",
        "lightx2v/common/ops/attn/__init__.py": """
            from lightx2v.utils.registry_factory import ATTN_WEIGHT_REGISTER
            ATTN_WEIGHT_REGISTER["dynamic_sparse_attn"] = type("Dynamic", (), {"operator": "", "sparsity_ratio": 0})""",
    }
    for name, text in files.items():
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))
    script = f"""
    import sitecustomize, sys
    assert sitecustomize.has_run and "torch" not in sys.modules
    from lightx2v.utils.registry_factory import *
    assert ("spanattn_8bit" in PLATFORM_ATTN_WEIGHT_REGISTER) == {has_plug_ins}
    assert ATTN_WEIGHT_REGISTER["spanattn_nbhd"]().name == "spanattn_nbhd"
    assert SPARSE_OPERATOR_REGISTER["spanattn_operator"]().q_block_size == 128
    assert ATTN_WEIGHT_REGISTER["dynamic_sparse_attn"]({{"operator": "spanattn"}}).apply_func
    """
    result = python(dedent(script), *([] if has_plug_ins else ["-m", "spanattn", "run"]), "script.py")
    assert result.returncode == 0, result.stderr


def test_run_needs_a_script(capsys):
    assert main(["run"]) == 2
    assert "name a script" in capsys.readouterr().err
