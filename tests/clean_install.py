"""A virtual environment that sees nothing of ours, and has no compiler on its PATH."""

import json
import os
import subprocess
import sys
from pathlib import Path

from conftest import Command

OURS = ("PYTHONPATH", "CONDA_PREFIX", "CMAKE_PREFIX_PATH", "LD_LIBRARY_PATH", "CC", "CXX")
CLEAN = {name: value for name, value in os.environ.items() if name not in OURS} | {"PATH": ""}


class CleanCommand(Command):
    def __init__(self, path):
        self.path = path

    def run(self, *arguments, env=None, **options):
        return super().run(*arguments, env=CLEAN | (env or {}), **options)


class CleanInstall:
    def __init__(self, folder, requirement, python=sys.executable):
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", "--quiet", "--python", folder / "bin/python"]
        subprocess.run([*pip, "install", "--no-compile", requirement], check=True, env=CLEAN)
        self.bitlathe = CleanCommand(folder / "bin/bitlathe")
        self.interpreter = CleanCommand(folder / "bin/python")
        (self.package,) = Path(folder).glob("lib/*/site-packages/bitlathe")

    def python(self, script, cwd):
        """What it prints."""
        result = self.interpreter.run("-c", script, cwd=cwd)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def evaluate(self, expression, cwd):
        script = f"import json, numpy, bitlathe; print(json.dumps({expression}))"
        return json.loads(self.python(script, cwd))
