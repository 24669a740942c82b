import json
import subprocess
from pathlib import Path

import pytest

BUILD = Path(__file__).resolve().parent.parent / "build" / "release"


class Command:
    """The built `bitlathe` command, run as a user would."""

    path = BUILD / "bitlathe"

    def run(self, *arguments, **options):
        command = [str(word) for word in (self.path, *arguments)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    def __call__(self, *arguments, **options):
        """The JSON report of a run that must succeed."""
        result = self.run(*arguments, "--json", **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def fails(self, *arguments, status=1, **options):
        """The message of a run that must fail."""
        result = self.run(*arguments, **options)
        assert result.returncode == status, result.stdout + result.stderr
        assert result.stdout == ""
        return result.stderr


@pytest.fixture(scope="session")
def bitlathe():
    return Command()
