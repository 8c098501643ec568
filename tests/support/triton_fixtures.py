"""TritonOps for tests: on a GPU if there is one, else in the interpreter, watched for races."""

import functools
import itertools
import types

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

ON_GPU = torch.cuda.is_available()
DTYPES = [torch.float32, torch.float16]
if ON_GPU:
    DTYPES.append(torch.bfloat16)

# The interpreter's numpy warns of the infinities that a softmax or a sigmoid passes through.
quiet_numpy = pytest.mark.filterwarnings("ignore::RuntimeWarning")
interpreter_only = pytest.mark.skipif(ON_GPU, reason="there is a GPU")


def with_dtypes(cases):
    """Pair each case with every dtype on a GPU, but with only one in the slow interpreter."""
    if ON_GPU:
        return list(itertools.product(DTYPES, cases))
    return list(zip(itertools.cycle(DTYPES), cases))


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _call(function, *args, **kwargs):
    return _interpreted(function.fn)(*args, **kwargs)


def _launcher(kernel, grid):
    return interpreter.GridExecutor(_interpreted(kernel.fn), kernel.arg_names, grid)


def _enable_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # Whatever was imported before that, such as tl.sum, was defined for the compiler.
    monkeypatch.setattr(triton.JITFunction, "__call__", _call)
    # So were our own kernels, if an earlier test counted their launches on the meta device.
    monkeypatch.setattr(triton.JITFunction, "__getitem__", _launcher)
    # The interpreter would patch triton.language again at every call within a kernel, which takes
    # most of its time. Once for each launch is enough.
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", _call)
    whole_language = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    patch_lang = interpreter._patch_lang
    monkeypatch.setattr(interpreter, "_patch_lang", lambda _: patch_lang(whole_language))
    # It would also repeat all integer arithmetic in 64 bits, for checks that are switched off.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)


def _watch_for_races(monkeypatch):
    """Fail a launch in which one program writes an address that another reads or writes.

    The interpreter runs programs one after the other, so their results would not show it.
    """
    builder = interpreter.interpreter_builder
    launch = interpreter.GridExecutor.__call__
    load = builder.create_masked_load
    store = builder.create_masked_store
    reads = []
    writes = []

    def record(log, pointers, mask):
        program = np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
        log.append((pointers.data[mask.data], program))

    def recorded_load(pointers, mask, *rest):
        record(reads, pointers, mask)
        return load(pointers, mask, *rest)

    def recorded_store(pointers, values, mask, *rest):
        record(writes, pointers, mask)
        return store(pointers, values, mask, *rest)

    def flatten(log):
        """Return every address in the log, and the program that accessed each."""
        addresses, programs = zip(*log, strict=True)
        return np.concatenate(addresses), np.repeat(programs, list(map(len, addresses)))

    def watched_launch(executor, *args, **kwargs):
        reads.clear()
        writes.clear()
        launch(executor, *args, **kwargs)
        if any(len(addresses) for addresses, _ in writes):
            (addresses, writers) = flatten(writes)
            (touched, programs) = flatten(reads + writes)
            written, first = np.unique(addresses, return_index=True)
            in_range = (touched >= written[0]) & (touched <= written[-1])
            index = np.searchsorted(written, touched[in_range])
            shared = (written[index] == touched[in_range]) & (
                writers[first][index] != programs[in_range]
            )
            assert not shared.any(), f"the programs of {executor.fn.__name__} race"

    monkeypatch.setattr(builder, "create_masked_load", recorded_load)
    monkeypatch.setattr(builder, "create_masked_store", recorded_store)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", watched_launch)


@pytest.fixture
def make_ops(monkeypatch):
    if not ON_GPU:
        _enable_interpreter(monkeypatch)
        _watch_for_races(monkeypatch)
    from kvspan.kernels.triton.ops import TritonOps

    return TritonOps


@pytest.fixture(params=DTYPES, ids=str)
def ops(request, make_ops):
    return make_ops(request.param)
