"""TritonOps for tests: on a GPU if there is one, else in the interpreter."""

import functools
import types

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


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _call(function, *args, **named):
    return _interpreted(function.fn)(*args, **named)


@pytest.fixture
def make_ops(monkeypatch):
    if not ON_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        # Whatever was imported before that, such as tl.sum, was defined for the compiler.
        monkeypatch.setattr(triton.JITFunction, "__call__", _call)
        # At every call within a kernel, the interpreter would put its own language in place
        # again, which is most of its time. Once for each launch is enough.
        monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", _call)
        whole_language = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        install = interpreter._patch_lang
        monkeypatch.setattr(interpreter, "_patch_lang", lambda _: install(whole_language))
        # It would also repeat all integer arithmetic in 64 bits, for checks that are switched off.
        options = interpreter.InterpreterOptions(sanitize_overflow=False)
        monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    from kvspan.kernels.triton.ops import TritonOps

    return TritonOps


@pytest.fixture(params=DTYPES, ids=str)
def ops(request, make_ops):
    return make_ops(request.param)
