"""`python -m bitlathe` is the `bitlathe` command."""

from _bitlathe_command import main

if __name__ == "__main__":
    main()
