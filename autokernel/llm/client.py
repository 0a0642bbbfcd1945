"""One way to ask a language model, whoever serves it."""

from autokernel.core.dialogue import Prompt, Reply

__all__ = ["LlmError", "Prompt", "Reply"]


class LlmError(Exception):
    """A fault that may pass: the network, an overloaded server, a rate limit."""
