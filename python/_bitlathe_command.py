"""The `bitlathe` command of an installed package, which starts the program inside it.

This is outside the package, whose imports would add a tenth of a second to every run.
"""

import os
import signal
import sys
import sysconfig

PROGRAM = os.path.join(os.path.dirname(__file__), "bitlathe", "bitlathe")


def put_downloader_on_path() -> None:
    """`hf` is installed beside the interpreter, whose environment need not be activated."""
    folders = os.get_exec_path()
    if (scripts := sysconfig.get_path("scripts")) not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])


def main() -> None:
    put_downloader_on_path()
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # The program goes by its name, which a link may make llama-quantize.
    os.execv(PROGRAM, sys.argv)
