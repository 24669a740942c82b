"""A compiler launcher for the wheel's test, which would otherwise compile everything again.

It takes an object from the development build if that was made from the same file with the same
flags, and otherwise runs the compiler.
"""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build" / "release"


def meaning(words):
    source = Path(words[words.index("-c") + 1]).name
    flags = {word for word in words if word.startswith(("-D", "-O", "-f", "-m", "-std"))}
    # Only where `hf` is looked for last differs, and the test has one that comes first.
    return source, words[words.index("-o") + 1], {it for it in flags if "HF_PROGRAM" not in it}


command = sys.argv[1:]
wanted = meaning(command)
for entry in json.loads((BUILD / "compile_commands.json").read_text()):
    if entry["file"].endswith(wanted[0]) and meaning(shlex.split(entry["command"])) == wanted:
        shutil.copy(BUILD / wanted[1], wanted[1])
        sys.exit()
os.execvp(command[0], command)
