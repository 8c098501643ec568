"""Bounds the time of a chat template, by counting the Python calls that it makes.

Some templates look through all later messages for each message. A long conversation would then
hold one of the router's few threads for minutes. Jinja has no limit of its own.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

# Counting slows a template down, and so few messages cannot take long.
_MAX_UNCOUNTED_MESSAGES = 1000
_BASE_CALLS = 4_000_000
_CALLS_PER_MESSAGE = 200


class TooManyCalls(BaseException):
    """A template has used up its calls. It is no Exception, so that nothing tries again."""


@contextlib.contextmanager
def limit_calls(num_messages: int) -> Iterator[None]:
    """Raise TooManyCalls in this thread, if the block makes too many for a conversation."""
    if num_messages <= _MAX_UNCOUNTED_MESSAGES:
        yield
        return
    calls_left = _BASE_CALLS + _CALLS_PER_MESSAGE * num_messages

    def count_call(*_: object) -> None:
        nonlocal calls_left
        calls_left -= 1
        if calls_left < 0:
            raise TooManyCalls

    previous = sys.gettrace()
    sys.settrace(count_call)
    try:
        yield
    finally:
        sys.settrace(previous)
