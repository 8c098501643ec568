"""An event loop on a virtual clock, which runs many simulated processes in one thread."""

import asyncio
import contextvars
import heapq
import itertools
import time
from collections import deque
from unittest import mock

# Real work takes time. Without this, a retry loop that never sleeps would stop the clock.
_CALLBACK_SECONDS = 2e-6
_MAX_CALLBACKS = 2_000_000
_MAX_CLOSING_ROUNDS = 100

_current_process = contextvars.ContextVar("process", default=None)


class Violation(AssertionError):
    """The deployment has broken one of its promises."""


def current_process():
    return _current_process.get()


class Process:
    """A set of callbacks and tasks that can be frozen together. They inherit it by context."""

    def __init__(self, name):
        self.name = name
        self.alive = True
        self._num_freezes = 0
        self._held = []
        self._context = contextvars.Context()
        self._context.run(_current_process.set, self)

    @property
    def is_running(self):
        return self.alive and not self._num_freezes

    def spawn(self, coroutine):
        return asyncio.get_running_loop().create_task(coroutine, context=self._context.copy())

    def hold(self, handle):
        self._held.append((handle, self))

    async def freeze(self, seconds):
        self._num_freezes += 1
        await asyncio.sleep(seconds)
        self._num_freezes -= 1
        asyncio.get_running_loop().resume(self.take_held())

    def take_held(self):
        held = self._held
        self._held = []
        return held


class VirtualLoop(asyncio.AbstractEventLoop):
    """Runs callbacks in asyncio's order, and jumps to the next timer when there are none."""

    def __init__(self):
        self.tasks = {}  # every task that was created, with its process
        self.failure = None
        self.is_ending = False
        self._now = 1000.0
        self._ready = deque()
        self._timers = []
        self._timer_ids = itertools.count()
        self._num_callbacks = 0

    def run(self, coroutine):
        """Run a coroutine to its end, or raise the first failure. Then end every task."""
        real_monotonic = time.monotonic

        def monotonic():
            return self._now if asyncio._get_running_loop() is self else real_monotonic()

        with mock.patch("time.monotonic", monotonic):
            asyncio._set_running_loop(self)
            try:
                main = self.create_task(coroutine)
                while not (main.done() or self.failure):
                    self._run_once()
                if self.failure:
                    raise self.failure
                return main.result()
            finally:
                self._close_tasks()
                asyncio._set_running_loop(None)

    def fail(self, error):
        self.failure = self.failure or error

    def resume(self, held):
        self._ready.extend(held)

    def _run_once(self):
        if not self._ready:
            self._now = max(self._now, self._timers[0][0])
        while self._timers and self._timers[0][0] <= self._now:
            self._ready.append(heapq.heappop(self._timers)[2:])
        for _ in range(len(self._ready)):
            handle, process = self._ready.popleft()
            if handle.cancelled():
                continue
            if process and not (process.is_running or self.is_ending):
                process.hold(handle)
                continue
            self._now += _CALLBACK_SECONDS
            self._num_callbacks += 1
            handle._run()
        if self._num_callbacks > _MAX_CALLBACKS:
            self.fail(Violation("the event loop is spinning"))

    def _close_tasks(self):
        """Unwind the unfinished tasks now, or the collector would do so within another run."""
        self.is_ending = True
        self._timers.clear()
        for process in filter(None, self.tasks.values()):
            self.resume(process.take_held())
        for _ in range(_MAX_CLOSING_ROUNDS):
            unfinished = [task for task in self.tasks if not task.done()]
            if not unfinished:
                return
            for task in unfinished:
                task.cancel()
            if self._ready:
                self._run_once()

    # The rest is the part of asyncio's interface that kvspan uses.

    def time(self):
        return self._now

    def call_soon(self, callback, *args, context=None):
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append((handle, context.get(_current_process)))
        return handle

    def call_at(self, when, callback, *args, context=None):
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        entry = (when, next(self._timer_ids), handle, context.get(_current_process))
        heapq.heappush(self._timers, entry)
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._now + delay, callback, *args, context=context)

    def call_outside(self, when, callback, *args):
        """Schedule a callback that belongs to no process, as the network's do."""
        return self.call_at(when, callback, *args, context=contextvars.Context())

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        context = contextvars.copy_context() if context is None else context
        task = asyncio.Task(coro, loop=self, name=name, context=context)
        self.tasks[task] = context.get(_current_process)
        return task

    def run_in_executor(self, executor, func, *args):
        async def run_later():
            await asyncio.sleep(0.001)
            return func(*args)

        return self.create_task(run_later())

    def call_exception_handler(self, context):
        # The other reports come from the garbage collector, at times that no seed decides.
        if "handle" in context:
            self.fail(context["exception"])

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        pass
