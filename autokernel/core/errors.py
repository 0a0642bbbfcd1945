"""Failures that are told to the user without a traceback."""


class SetupError(Exception):
    """Bad input or set-up (exit 2). The message names the cause and the fix."""


class MachineError(SetupError):
    """No model or candidate is at fault. The run stops, and can be resumed."""


class UnsupportedError(Exception):
    """The generator cannot write this problem. The message names the operator or the limit."""
