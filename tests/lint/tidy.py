"""Runs clang-tidy on all the C++ and CUDA that a configured build compiles.

clang-tidy spends most of its time in headers, so a folder's files are first checked as one. They are concatenated and
not included, because some checks look only at the main file. If that finds anything, which may be only that two files
use one private name, each file is checked alone, and that decides.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Those of g++ and nvcc that decide what a file means, and which warnings it gets.
FLAG = re.compile(r'(?<= )(?:(?:-isystem |-I)(?:"[^"]*"|\S+)|-(?:[DWm]|std=|fopenmp)\S*)')


@dataclass(frozen=True)
class Group:
    sources: list[Path]
    flags: tuple[str, ...]
    joined: Path

    def errors_of(self, source: Path) -> str:
        # clang cannot see that inline assembly writes to its operands.
        checks = ["--checks=-misc-const-correctness"] if source.suffix == ".cu" else []
        folders = [f"-iquote{folder}" for folder in {member.parent for member in self.sources}]
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", *checks, str(source)]
        done = subprocess.run([*command, "--", *self.flags, *folders], capture_output=True, text=True)
        return f"clang-tidy fails on {source}:\n{done.stdout}{done.stderr}" if done.returncode else ""

    def errors(self) -> str:
        if len(self.sources) > 1:
            self.joined.write_text("".join(source.read_text() for source in self.sources))
            errors = self.errors_of(self.joined)
            if not errors:
                return ""
            print("Checking files one by one, which is slower, because", *errors.splitlines()[:2], flush=True)
        return "".join(map(self.errors_of, self.sources))


def clang_flags(source: Path, command: str) -> tuple[str, ...]:
    flags = shlex.split(" ".join(FLAG.findall(command)))
    if source.suffix == ".cu":
        toolkit = Path(shlex.split(command)[0]).parents[1]
        flags += ["-xcuda", "--cuda-host-only", "-Wno-unknown-cuda-version", f"--cuda-path={toolkit}"]
    return tuple(flags)


def group_name(source: Path, build: Path) -> str | None:
    """None for what is not checked: fetched code, the released C program, and the kernels' second dtype."""
    if source.is_relative_to(build):
        return "kernels.cu" if source.name.endswith("_BFLOAT16.cu") else None
    if source.suffix == ".cu":  # these all name their constants alike
        return source.name
    return "_".join(source.relative_to(ROOT).parts[:2]) + ".cpp" if source.suffix == ".cpp" else None


def groups_of(build: Path) -> list[Group]:
    members: dict[tuple[str, tuple[str, ...]], list[Path]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if name := group_name(source, build):
            members[name, clang_flags(source, entry["command"])].append(source)
    folder = build / "lint"
    folder.mkdir(exist_ok=True)
    return [Group(sources, flags, folder / f"{n}_{name}") for n, ((name, flags), sources) in enumerate(members.items())]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    groups = groups_of(arguments.build.resolve())
    with ThreadPoolExecutor(arguments.jobs) as pool:
        errors = "".join(pool.map(Group.errors, groups))
    print(errors or f"clang-tidy finds nothing in {sum(len(group.sources) for group in groups)} files.")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
