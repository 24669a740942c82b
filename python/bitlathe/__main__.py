"""The `bitlathe` command of an installed package."""

import os
import signal
import sys

from bitlathe._program import PROGRAM, put_downloader_on_path


def main() -> None:
    put_downloader_on_path()
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(PROGRAM, ["bitlathe", *sys.argv[1:]])


if __name__ == "__main__":
    main()
