"""The version that our pickles and state_dicts carry."""

from bitlathe._errors import Error

#: Version 1 is what the first release wrote, without a number.
VERSION = 3


def check_version(version: int, what: str) -> None:
    if version > VERSION:
        raise Error(
            f"{what} has version {version}, and this bitlathe reads up to {VERSION}; upgrade it",
            "Unsupported",
        )
