"""The `bitlathe` command of an installed package."""

import os
import signal
import sys
from pathlib import Path

from bitlathe import _core
from bitlathe._commands import put_downloader_on_path


def main() -> None:
    put_downloader_on_path()
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(_core.__file__).with_name("bitlathe"), ["bitlathe", *sys.argv[1:]])


if __name__ == "__main__":
    main()
