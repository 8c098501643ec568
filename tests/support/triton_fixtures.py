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
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]

# The interpreter's numpy warns of the infinities that a softmax or a sigmoid passes through.
quiet_numpy = pytest.mark.filterwarnings("ignore::RuntimeWarning")
interpreter_only = pytest.mark.skipif(ON_GPU, reason="there is a GPU")


def with_dtypes(cases):
    """Each case in every dtype on a GPU, but in only one in the slow interpreter."""
    return list(itertools.product(DTYPES, cases) if ON_GPU else zip(itertools.cycle(DTYPES), cases))


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _call(function, *args, **named):
    return _interpreted(function.fn)(*args, **named)


def _interpret(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # Whatever was imported before that, such as tl.sum, was defined for the compiler.
    monkeypatch.setattr(triton.JITFunction, "__call__", _call)
    # At every call within a kernel, the interpreter would put its own language in place again,
    # which is most of its time. Once for each launch is enough.
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", _call)
    whole_language = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    install = interpreter._patch_lang
    monkeypatch.setattr(interpreter, "_patch_lang", lambda _: install(whole_language))
    # It would also repeat all integer arithmetic in 64 bits, for checks that are switched off.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)


def _watch_for_races(monkeypatch):
    """Fail a launch in which one program writes an address that another reads or writes.

    The interpreter runs programs one after the other, so their results would not show it.
    """
    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    load, store = builder.create_masked_load, builder.create_masked_store
    reads, writes = [], []

    def note(log, pointers, mask):
        program = np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
        log.append((pointers.data[mask.data], program))

    def noted_load(pointers, mask, *rest):
        note(reads, pointers, mask)
        return load(pointers, mask, *rest)

    def noted_store(pointers, values, mask, *rest):
        note(writes, pointers, mask)
        return store(pointers, values, mask, *rest)

    def joined(log):
        addresses, programs = zip(*log, strict=True)
        return np.concatenate(addresses), np.repeat(programs, list(map(len, addresses)))

    def watched_launch(executor, *args, **named):
        reads.clear()
        writes.clear()
        launch(executor, *args, **named)
        if any(len(addresses) for addresses, _ in writes):
            (addresses, writers), (touched, programs) = joined(writes), joined(reads + writes)
            written, first = np.unique(addresses, return_index=True)
            near = (touched >= written[0]) & (touched <= written[-1])
            at = np.searchsorted(written, touched[near])
            shared = (written[at] == touched[near]) & (writers[first][at] != programs[near])
            assert not shared.any(), f"the programs of {executor.fn.__name__} race"

    monkeypatch.setattr(builder, "create_masked_load", noted_load)
    monkeypatch.setattr(builder, "create_masked_store", noted_store)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", watched_launch)


@pytest.fixture
def make_ops(monkeypatch):
    if not ON_GPU:
        _interpret(monkeypatch)
        _watch_for_races(monkeypatch)
    from kvspan.kernels.triton.ops import TritonOps

    return TritonOps


@pytest.fixture(params=DTYPES, ids=str)
def ops(request, make_ops):
    return make_ops(request.param)
