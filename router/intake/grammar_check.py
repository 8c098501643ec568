"""Compiling a client's grammar in a subprocess first, so that a bad one cannot crash a worker.

llguidance compiles by recursion, and a long chain of references overflows its stack. The subprocess
has a much smaller stack than a worker, so a grammar that compiles here does not overflow there.

The subprocess runs this module, and speaks lines of JSON over its standard input and output.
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
from typing import Any, Literal

from llguidance.gbnf_to_lark import any_to_lark

from ...core.errors import RequestError, Unavailable
from ...core.grammar import GrammarCompiler, GrammarError

MAX_CPU_SECONDS = 2  # for one grammar

_STACK_BYTES = 1 << 20
_MAX_MEMORY_BYTES = 4 << 30
_MAX_CACHED_VERDICTS = 256
_PROBLEM_BY_EXIT_STATUS = {
    -signal.SIGPROF: "is too complex: it takes too long to compile",
    -signal.SIGSEGV: "is too complex: its rules or references nest too deeply",
    -signal.SIGABRT: "is too complex: it takes too much memory to compile",
}
_Task = Literal["start", "convert"]
_Verdict = tuple[str, str | None]  # a task's result, and the problem if the task failed


class GrammarChecker:
    """Checks grammars one at a time in a subprocess, and caches the verdicts.

    The subprocess starts on first use. It ends when this object is collected or the router exits.
    """

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="grammar-check")
        self._lock = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._kill_process: Callable[[], object] = lambda: None
        self._verdicts: dict[bytes, _Verdict] = {}  # least recently used first

    async def check(self, field: str, grammar: str, stop_ids: tuple[int, ...]) -> None:
        """Raise RequestError unless the grammar compiles and allows some first token."""
        await self._run(field, "start", grammar, stop_ids)

    async def to_lark(self, field: str, text: str) -> str:
        """Convert a grammar in GBNF or Lark to Lark. Raises RequestError."""
        return await self._run(field, "convert", text, stop_ids=())

    async def _run(self, field: str, task: _Task, text: str, stop_ids: tuple[int, ...]) -> str:
        query = _encode_line([task, text, stop_ids])
        key = hashlib.blake2b(query).digest()
        if key not in self._verdicts:
            async with self._lock:
                if key not in self._verdicts:  # an earlier request may have had the same grammar
                    future = self._thread.submit(self._query_process, query)
                    self._verdicts[key] = await asyncio.wrap_future(future)
        verdict = self._verdicts.pop(key)
        self._verdicts[key] = verdict  # now the most recently used
        if len(self._verdicts) > _MAX_CACHED_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        result, problem = verdict
        if problem:
            raise RequestError(field, problem)
        return result

    def _query_process(self, query: bytes) -> _Verdict:
        """Wait for a verdict. Raises Unavailable if the process dies of some other cause."""
        if self._process is None or self._process.poll() is not None:
            self._kill_process()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # so that Ctrl-C in a terminal reaches only the server
            )
            self._kill_process = weakref.finalize(self, _kill, self._process)
            setup = _encode_line([self._tokenizer_json(), self._vocab_size, MAX_CPU_SECONDS])
            query = setup + query
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(query)
            process.stdin.flush()
        answer = process.stdout.readline()
        if answer:
            return json.loads(answer)
        status = process.wait()
        self._kill_process()
        if status not in _PROBLEM_BY_EXIT_STATUS:
            raise Unavailable(f"the process that checks grammars ended with status {status}")
        return "", _PROBLEM_BY_EXIT_STATUS[status]


def _encode_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _serve_queries() -> None:
    """Run the subprocess's loop, which answers each line of input with one verdict."""
    tokenizer_json, vocab_size, max_seconds = json.loads(sys.stdin.buffer.readline())
    compiler = GrammarCompiler(lambda: tokenizer_json, vocab_size)
    for line in sys.stdin.buffer:
        task, text, stop_ids = json.loads(line)
        result = ""
        problem = None
        try:
            compiler.load()
            signal.setitimer(signal.ITIMER_PROF, max_seconds)  # its signal ends the process
            if task == "start":
                compiler.start(text, stop_ids).allowed_mask()
            else:
                result = any_to_lark(text)
        except GrammarError as error:
            problem = f"cannot be enforced: {error}"
        except BaseException as error:  # the converter raises plain Exception, and Rust may panic
            problem = f"cannot be read: {str(error)[:300]}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([result, problem]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve_queries).start()
