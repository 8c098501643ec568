"""Trying a client's grammar before any worker sees it, in a process that may die of it.

llguidance compiles by recursion, and a long chain of references overflows its stack. The trial has
a much smaller stack than a worker, so what compiles here does not overflow there.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance.gbnf_to_lark import any_to_lark

from ...core.errors import RequestError, Unavailable
from ...core.grammar import GrammarCompiler, GrammarError

SECONDS = 2  # of processor time, for one grammar

_STACK_BYTES = 1 << 20
_MEMORY_BYTES = 4 << 30
_REMEMBERED = 256
_DEATHS = {
    -signal.SIGPROF: "is too complex: it takes too long to compile",
    -signal.SIGSEGV: "is too complex: its rules or references nest too deeply",
    -signal.SIGABRT: "is too complex: it takes too much memory to compile",
}
_Verdict = tuple[str, str | None]  # a result, or why there is none


class GrammarCheck:
    """Starts its process when first needed. That ends when this object or its own process does."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._thread = ThreadPoolExecutor(1, "grammar-check")
        self._turn = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._end: Callable[[], object] = lambda: None  # ends that process
        self._verdicts: dict[bytes, _Verdict] = {}

    async def check(self, field: str, grammar: str, stop_ids: tuple[int, ...]) -> None:
        """Raises RequestError unless an answer can begin under this grammar."""
        await self._have(field, "start", grammar, stop_ids)

    async def to_lark(self, field: str, text: str) -> str:
        """From GBNF or Lark. Raises RequestError."""
        return await self._have(field, "convert", text, ())

    async def _have(self, field: str, task: str, text: str, stop_ids: tuple[int, ...]) -> str:
        question = _line([task, text, stop_ids])
        key = hashlib.blake2b(question).digest()
        if key not in self._verdicts:
            async with self._turn:
                if key not in self._verdicts:  # a request ahead of this one may have had the same
                    asking = self._thread.submit(self._ask, question)
                    self._verdicts[key] = await asyncio.wrap_future(asking)
        verdict = self._verdicts[key] = self._verdicts.pop(key)
        if len(self._verdicts) > _REMEMBERED:
            del self._verdicts[next(iter(self._verdicts))]
        result, problem = verdict
        if problem:
            raise RequestError(field, problem)
        return result

    def _ask(self, question: bytes) -> _Verdict:
        """Raises Unavailable if the process fails through no fault of the grammar."""
        if self._process is None or self._process.poll() is not None:
            self._end()
            command = [sys.executable, "-P", "-m", __name__]
            pipe = subprocess.PIPE
            # Its own session, so that Ctrl-C in a terminal is only the server's to handle.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, start_new_session=True
            )
            self._end = weakref.finalize(self, _end, self._process)
            question = _line([self._tokenizer_json(), self._vocab_size, SECONDS]) + question
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(question)
            process.stdin.flush()
        if answer := process.stdout.readline():
            return json.loads(answer)
        status = process.wait()
        self._end()
        if status not in _DEATHS:
            raise Unavailable(f"the process that checks grammars ended with status {status}")
        return "", _DEATHS[status]


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _serve() -> None:
    tokenizer_json, vocab_size, seconds = json.loads(sys.stdin.buffer.readline())
    grammars = GrammarCompiler(lambda: tokenizer_json, vocab_size)
    for line in sys.stdin.buffer:
        task, text, stop_ids = json.loads(line)
        try:
            grammars.load()
            signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
            if task == "start":
                grammars.start(text, stop_ids).allowed_mask()
            verdict = any_to_lark(text) if task == "convert" else "", None
        except GrammarError as error:
            verdict = "", f"cannot be enforced: {error}"
        except BaseException as error:  # the converter raises plain Exception; Rust panics
            verdict = "", f"cannot be read: {str(error)[:300]}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
