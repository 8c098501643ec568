"""Computes grammar masks on threads, so that no grammar holds up the worker's event loop.

A request sits out the steps that are scheduled while its mask is being computed. There are two
kinds of job, so that a costly grammar delays only itself:

- The masks of all requests whose grammars have been cheap go in one parallel call of llguidance.
- Compiling, checking drafts, and the masks of a costly grammar go in a job for that grammar alone.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ..core.grammar import Constraint, GrammarCompiler, GrammarError, compute_masks
from .scheduler.request import Request, RequestStatus

_CHEAP_SECONDS = 0.002  # For one mask.
_MAX_SEPARATE_JOBS = 4  # That run at once.
_SHARED = ""  # The key of the job for all cheap masks. The other jobs go by their grammar.


@dataclass(eq=False)
class _Task:
    """One request's share of a job. The job's thread touches nothing else of the request."""

    request: Request
    constraint: Constraint | None
    new_tokens: list[int]  # The constraint has yet to accept these.
    drafts: list[int] | None = None  # If set, the masks after these are wanted, and no other.
    masks: list[bytes] = field(default_factory=list)
    error: GrammarError | None = None
    is_cheap: bool = False


class GrammarMasks:
    """Keeps each request's grammar mask up to date with its tokens."""

    def __init__(
        self,
        compiler: GrammarCompiler,
        on_ready: Callable[[], None],
        on_error: Callable[[Request, str], None],
    ) -> None:
        self.compiler = compiler
        self._on_ready = on_ready
        self._on_error = on_error
        self._shared_thread = ThreadPoolExecutor(1, "kvspan-masks")
        self._separate_threads = ThreadPoolExecutor(_MAX_SEPARATE_JOBS, "kvspan-grammar")
        self._queued: dict[str, list[_Task]] = defaultdict(list)  # By job key.
        self._running: dict[str, asyncio.Task[None]] = {}

    @property
    def expects_masks_soon(self) -> bool:
        return _SHARED in self._running

    def update(self, request: Request, num_new_tokens: int) -> None:
        """Ask for the mask that follows a request's tokens, of which the last few are new."""
        output = request.output
        output.awaits_mask = True
        new_tokens = request.tokens[len(request.tokens) - num_new_tokens :]
        key = _SHARED if output.mask_is_cheap else request.sampling.grammar or ""
        self._queued[key].append(_Task(request, output.constraint, new_tokens))

    def check_drafts(self, request: Request) -> None:
        """Cut a request's proposed drafts where they leave its grammar, and find their masks."""
        request.output.awaits_mask = True
        task = _Task(request, request.output.constraint, [], drafts=request.spec.proposed)
        self._queued[request.sampling.grammar or ""].append(task)

    def start_jobs(self) -> None:
        if not self._queued:
            return
        for key in self._queued.keys() - self._running.keys():
            self._running[key] = asyncio.create_task(self._run_job(key, self._queued.pop(key)))

    def close(self) -> None:
        for job in self._running.values():
            job.cancel()
        self._shared_thread.shutdown(wait=False)
        self._separate_threads.shutdown(wait=False)

    async def _run_job(self, key: str, tasks: list[_Task]) -> None:
        loop = asyncio.get_running_loop()
        try:
            if key == _SHARED:
                await loop.run_in_executor(self._shared_thread, _compute_together, tasks)
            else:
                await loop.run_in_executor(self._separate_threads, self._compute_in_turn, tasks)
        except Exception as error:  # The requests must not wait for ever.
            for task in tasks:
                task.error = GrammarError(f"its grammar mask could not be computed: {error!r}")
        del self._running[key]
        for task in tasks:
            if task.request.status is not RequestStatus.FINISHED:
                self._deliver(task)
        self._on_ready()

    def _deliver(self, task: _Task) -> None:
        request = task.request
        request.output.awaits_mask = False
        if task.error:
            self._on_error(request, str(task.error))
        elif task.drafts is None:
            request.output.constraint = task.constraint
            request.output.mask = task.masks[0]
            request.output.mask_is_cheap = task.is_cheap
        elif request.spec.proposed is task.drafts:  # Otherwise a preemption has dropped them.
            request.spec.proposed = task.drafts[: len(task.masks)]
            request.spec.masks = task.masks

    def _compute_in_turn(self, tasks: list[_Task]) -> None:
        compiled: dict[tuple[int, ...], Constraint] = {}  # By stop tokens, for a request's choices.
        for task in tasks:
            if task.request.status is RequestStatus.FINISHED:
                continue  # Its client has gone.
            try:
                if task.constraint is None:
                    sampling = task.request.sampling
                    assert sampling.grammar
                    stop_ids = sampling.stop_token_ids
                    if stop_ids not in compiled:
                        compiled[stop_ids] = self.compiler.start(sampling.grammar, stop_ids)
                    task.constraint = compiled[stop_ids].fork()
                _compute_alone(task, task.constraint)
            except GrammarError as error:
                task.error = error


def _compute_alone(task: _Task, constraint: Constraint) -> None:
    if task.drafts is not None:
        constraint = constraint.fork()
        with contextlib.suppress(GrammarError):
            for token in task.drafts:
                constraint.accept(token)
                task.masks.append(constraint.allowed_mask())
        return
    for token in task.new_tokens:
        constraint.accept(token)
    began = time.thread_time()
    task.masks.append(constraint.allowed_mask())
    task.is_cheap = time.thread_time() - began < _CHEAP_SECONDS


def _compute_together(tasks: list[_Task]) -> None:
    began = time.perf_counter()
    advanced: dict[_Task, Constraint] = {}
    for task in tasks:
        assert task.constraint
        try:
            for token in task.new_tokens:
                task.constraint.accept(token)
            advanced[task] = task.constraint
        except GrammarError as error:
            task.error = error
    results = compute_masks(list(advanced.values()))
    # It is not known which grammar was slow. Each gets measured alone, and the cheap ones return.
    is_cheap = time.perf_counter() - began < _CHEAP_SECONDS * (len(tasks) + 10)
    for task, result in zip(advanced, results, strict=True):
        task.is_cheap = is_cheap
        if isinstance(result, GrammarError):
            task.error = result
        else:
            task.masks.append(result)
