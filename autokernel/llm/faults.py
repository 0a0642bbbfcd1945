"""What went wrong with a request, in terms that do not depend on the SDK."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input|request) (is )?too l(ong|arge)|request_too_large"
    r"|input token.*exceed|too many (input )?tokens",
    re.IGNORECASE,
)
_OUTPUT_LIMIT = re.compile(r"max_(completion_|new_)?tokens|in the completion|output ?tokens", re.IGNORECASE)
_FILTERED = re.compile(r"content[ _]?(filter|policy)|invalid_prompt", re.IGNORECASE)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance", re.IGNORECASE)
_TIME_OUTS = (408, 504, 524)  # a gateway gave up, while the model may have gone on


class LlmError(Exception):
    """A fault that may pass: the network, an overloaded server, a rate limit."""

    def __init__(self, message: str, dollars: float = 0.0, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.dollars = dollars  # the most that the attempt may have cost
        self.retry_after_s = retry_after_s


@dataclass
class RequestError(Exception):
    message: str  # may quote the key
    status: int | None = None  # None unless the server turned the request down
    reached: bool = True
    retry_after_s: float | None = None

    @property
    def may_be_billed(self) -> bool:
        return self.reached and (self.status is None or self.status in _TIME_OUTS)

    @property
    def may_pass(self) -> bool:
        if self.status is None:
            return self.reached
        return self.status in (408, 409, 429) or self.status >= 500

    @property
    def invalid(self) -> bool:
        return self.status in (400, 422)

    @property
    def too_long(self) -> bool:
        return self.status == 413 or (self.invalid and bool(_TOO_LONG.search(self.message)))

    @property
    def about_output_limit(self) -> bool:
        return self.invalid and bool(_OUTPUT_LIMIT.search(self.message))

    @property
    def filtered(self) -> bool:
        return self.invalid and bool(_FILTERED.search(self.message))

    @property
    def no_credit(self) -> bool:
        return self.status == 402 or bool(_NO_CREDIT.search(self.message))


@contextmanager
def as_request_error(*, accepted: bool = False) -> Iterator[None]:
    """`accepted`: the server has begun its answer, so no later error says that the request was free."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # the SDKs pass on their transport's errors, and those of any odd body
        # By name, as the SDKs use different copies of httpx.
        kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
        status = getattr(error, "status_code", None) or 0
        # litellm makes up status 500 for a lost connection and for a body that it cannot read.
        made_up = status == 500 and "litellm" in type(error).__module__ and "HTTPStatusError" not in kinds
        refused = status >= 300 and not accepted and not made_up
        raise RequestError(
            message=str(error) or type(error).__name__,
            status=status if refused else None,
            reached=accepted or kinds.isdisjoint({"ConnectError", "ConnectTimeout"}),
            retry_after_s=next(filter(None, map(_retry_after_s, _causes(error))), None),
        ) from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _retry_after_s(error: BaseException) -> float | None:
    headers = getattr(getattr(error, "response", None), "headers", {})
    for name, unit_s in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        try:
            seconds = float(headers[name]) * unit_s
        except (KeyError, ValueError):
            continue
        if 0 <= seconds < math.inf:
            return seconds
    return None
