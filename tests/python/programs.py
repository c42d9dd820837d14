"""Runs a program in a process of its own, which imports what this one does."""

import os
import subprocess
import sys


def output_of(*command, folder=None, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return result.stdout
