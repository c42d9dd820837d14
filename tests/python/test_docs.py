"""The examples and links of the manual, the changelog and the READMEs beside the code, on the CPU."""

import re
import shlex
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import programs
import spanattn
from spanattn.cli import main

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
BESIDE_CODE = sorted(page for folder in ("src", "python", "tests") for page in (ROOT / folder).rglob("README.md"))
PAGES = [README, *MANUAL, *BESIDE_CODE]
# Its examples may be of earlier versions, so only its links are followed.
CHANGELOG = ROOT / "CHANGELOG.md"
BLOCK = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<text>.*?)^(?P=indent)```$", re.MULTILINE | re.DOTALL)
# What a Python block prints, if a block of text comes straight after it.
PRINTED = re.compile(r"```python\n(?:(?!```).)*```\n\n```text\n(.*?)```", re.DOTALL)


def blocks_of(markdown, language):
    return [block for block in BLOCK.finditer(markdown) if block["language"] == language]


def on_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def on_pages_with(language):
    return on_pages([page for page in PAGES if blocks_of(page.read_text(), language)])


def links_of(page):
    """Each link inside the repository, as its file and the anchor in that."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text()))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def program_of(markdown):
    """The Python blocks alone, each line at its number in the page, so that a traceback points into the page."""
    program = ""
    for block in blocks_of(markdown, "python"):
        program += "\n" * (markdown.count("\n", 0, block.start("text")) - program.count("\n"))
        program += "".join(line.removeprefix(block["indent"]) for line in block["text"].splitlines(keepends=True))
    return program


def commands_of(markdown):
    """The words of each command in the shell blocks."""
    text = "".join(block["text"] for block in blocks_of(markdown, "sh")).replace("\\\n", " ").replace("&&", "\n")
    return [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]


# A process of its own, because a GPU cannot be hidden from one that has seen it.
output_of = partial(programs.output_of, CUDA_VISIBLE_DEVICES="")


@on_pages(PAGES)
def test_every_block_is_of_a_kind_that_is_tested(page):
    languages = [block["language"] for block in BLOCK.finditer(page.read_text())]
    assert 2 * len(languages) == page.read_text().count("```"), "a block's fences are malformed"
    assert set(languages) <= {"python", "cpp", "sh", "text"}


@on_pages_with("python")
def test_python_blocks_run_as_one_program_and_print_what_is_shown(page, tmp_path):
    (tmp_path / page.name).write_text(program_of(page.read_text()))
    output = output_of(sys.executable, page.name, folder=tmp_path)
    for shown in PRINTED.findall(page.read_text()):
        assert shown in output


@on_pages_with("cpp")
def test_cpp_blocks_run(page, tmp_path):
    for name in ("libspanattn.so", "libspanattn.so.0"):  # as installing leaves them; the package has only the first
        (tmp_path / name).symlink_to(Path(spanattn.__file__).with_name("libspanattn.so"))
    linking = ["-L.", f"-Wl,-rpath,{tmp_path}", "-lspanattn"]
    for block in blocks_of(page.read_text(), "cpp"):
        (tmp_path / "main.cpp").write_text(block["text"])
        output_of("c++", "-std=c++20", "-Wall", "-Werror", "main.cpp", f"-I{ROOT}/include", *linking, folder=tmp_path)
        output_of("./a.out", folder=tmp_path)


@on_pages_with("sh")
def test_commands(page, tmp_path, monkeypatch):
    """`spanattn` runs, though a benchmark only chooses its rows. Other tools must find their targets and files."""
    monkeypatch.chdir(tmp_path)
    for file in ("gpt2.safetensors", "video.safetensors"):
        save_file({name: torch.zeros(1, 4, 1, 8) for name in "qkv"}, file)
    Path("path/to/ComfyUI/custom_nodes").mkdir(parents=True)
    for words in commands_of(page.read_text()):
        arguments = words[words.index("spanattn") + 1 :] if "spanattn" in words else []
        if arguments[:1] == ["bench"]:
            assert main([*arguments, "--list"]) == 0, words
        elif arguments[:1] == ["run"]:  # it would replace this process; test_install.py lets it
            with mock.patch("os.execve", side_effect=SystemExit) as execute, pytest.raises(SystemExit):
                main(arguments)
            assert execute.call_args.args[1][1:] == arguments[1:]
        elif arguments[:1] in (["info"], ["mask"], ["comfyui"]):
            assert main(arguments) == 0, words
        elif words[0] == "make":
            output_of("make", "--dry-run", *words[1:], folder=ROOT)
        for word in words:
            assert not word.startswith(("examples/", "tests/")) or (ROOT / word).exists(), word


@on_pages([*PAGES, CHANGELOG])
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], target


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"({page.relative_to(ROOT)})" not in README.read_text()] == []


def test_the_architecture_page_leads_to_every_readme_beside_the_code():
    linked = {target for target, _ in links_of(ROOT / "docs" / "architecture.md")}
    assert BESIDE_CODE
    assert [page for page in BESIDE_CODE if page not in linked] == []


def test_blocks_keep_their_line_numbers():
    markdown = "text\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  if a:\n      b = 2\n  ```\n"
    assert program_of(markdown) == "\n\na = 1\n" + "\n" * 6 + "if a:\n    b = 2\n"
