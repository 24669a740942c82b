from bitlathe import _core

_context = _core.Context(0, 0)


def context() -> _core.Context:
    return _context


def set_num_threads(count: int) -> None:
    """Sets the threads for arrays and files; 0, the default, is every core.

    Quantized PyTorch layers follow `torch.set_num_threads` instead.
    """
    global _context
    _context = _core.Context(count, 0)


def get_num_threads() -> int:
    """The threads that work on arrays and files."""
    return _context.threads
