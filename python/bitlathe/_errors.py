class Error(RuntimeError):
    """Why an operation failed. The message says what, where, and what would work.

    `code` names the kind of fault, such as "InvalidArgument", "BadFile" or "NonFinite".
    """

    def __init__(self, message: str, code: str = "InvalidArgument") -> None:
        super().__init__(message)
        self.code = code
