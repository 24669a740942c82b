"""The `bitlathe` command of an installed package."""

import os
import signal
import sys

from bitlathe._program import PROGRAM, put_downloader_on_path


def main() -> None:
    put_downloader_on_path()
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # The program goes by its name, which a link may make llama-quantize.
    os.execv(PROGRAM, sys.argv)


if __name__ == "__main__":
    main()
