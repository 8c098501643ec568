"""CPU stand-ins for the GPU libraries, which assert the layouts and limits of the real ones.

torch's are registered as CPU kernels of the real operators, so torch itself binds their arguments.
fla's take their arguments by the real signatures, and compute with fla's own torch code. On a GPU,
the `libraries` fixture replaces nothing.
"""

import ast
import importlib.metadata
import itertools
import runpy
import sys
import types
import warnings
from collections import Counter
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import _meta_registrations

from support.triton_fixtures import ON_GPU

HALF_TYPES = (torch.float16, torch.bfloat16)


class StandIns:
    """The stand-ins' record of their calls. `faults` changes a call's result, or raises."""

    def __init__(self):
        self.calls = Counter()
        self.attention_shapes = set()
        self.faults = {}

    def _finish(self, name, result):
        self.calls[name] += 1
        return self.faults.get(name, lambda value: value)(result)

    def mm(self, x, weight, out_dtype, *, out):
        return self.addmm(torch.zeros_like(out), x, weight, out_dtype, out=out)

    def addmm(self, addend, x, weight, out_dtype, *, beta=1, alpha=1, out):
        assert x.dtype == weight.dtype in HALF_TYPES
        assert addend.dtype == out.dtype == out_dtype == torch.float32
        assert out.shape == (len(x), weight.shape[1])
        # With other strides, torch would copy an operand at every call.
        assert x.stride(1) == weight.stride(0) == out.stride(1) == 1
        return out.copy_(self._finish("cublas", addend + x.float() @ weight.float()))

    def scaled_mm(self, a, b, scale_a, recipe_a, _, scale_b, recipe_b, __, bias, dtype, *, out):
        # These are torch's own checks for CUDA, which also cover the shapes and strides of scales.
        _meta_registrations._check_scaled_mm_sizes_v2(a, b, scale_a, recipe_a, scale_b, recipe_b)
        assert recipe_a == [F.ScalingType.BlockWise1x128.value]
        assert recipe_b == [F.ScalingType.BlockWise128x128.value]
        num_tokens, num_inputs = a.shape
        assert num_tokens % 4 == 0 and len(scale_b[0]) % 4 == 0 and bias is None
        assert out.is_contiguous() and out.dtype == dtype and out.shape == (len(a), b.shape[1])
        a_scales = scale_a[0].repeat_interleave(128, 1)
        b_scales = scale_b[0].repeat_interleave(128, 0).repeat_interleave(128, 1)[:num_inputs]
        product = (a.float() * a_scales) @ (b.float() * b_scales)
        return out.copy_(self._finish("scaled_mm", product))

    def cudnn_attention(self, q, k, v, bias, with_lse, _=0.0, is_causal=False, *, scale):
        assert q.dtype == k.dtype == v.dtype in HALF_TYPES and bias is None and with_lse
        assert len(q) == 1 and k.shape[:3] == v.shape[:3] and q.shape[1] % k.shape[1] == 0
        for tensor in (q, k, v):
            assert tensor.stride(3) == 1 and tensor.shape[3] % 8 == 0 and tensor.shape[3] <= 256
            assert all(stride > 0 and stride % 8 == 0 for stride in tensor.stride()[:3])
        self.attention_shapes.add((q.shape[2], k.shape[2], is_causal))
        k, v = (tensor.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
        scores = scale * q.float() @ k.mT
        if is_causal:  # from the top left, whatever the two lengths are
            scores = scores + torch.full(scores.shape[2:], -torch.inf).triu(1)
        out = (scores.softmax(-1) @ v).to(q.dtype)
        lse = self._finish("cudnn", scores.logsumexp(-1, keepdim=True))
        return out, lse, None, None, 0, 0, None, None, None

    def chunk_rule(self, package, **given):
        arguments = types.SimpleNamespace(**_bind_fla_arguments(package, given))
        bounds = arguments.cu_seqlens.tolist()
        states = arguments.initial_state
        assert arguments.use_graph and len(bounds) - 1 == arguments.max_num_seqs == len(states) > 0
        assert bounds[0] == 0 and bounds == sorted(bounds) and bounds[-1] <= arguments.q.shape[1]
        assert arguments.cu_seqlens.dtype == torch.int64 and states.dtype == torch.float32
        assert arguments.output_final_state and not arguments.state_v_first
        inputs = _activate_fla_inputs(package, arguments)
        assert states.shape[1:] == (*inputs["k"].shape[2:], arguments.v.shape[3])
        naive = _load_fla_file(package, "naive.py")[f"naive_recurrent_{package}"]
        out = torch.full_like(arguments.v, torch.nan)  # Rows after the last sequence are undefined.
        final_states = []
        for state, (start, stop) in zip(states, itertools.pairwise(bounds), strict=True):
            part = {name: tensor[:, start:stop] for name, tensor in inputs.items()}
            out[:, start:stop], final = naive(
                **part, initial_state=state[None], output_final_state=True
            )
            final_states.append(final)
        return out, self._finish("fla", torch.cat(final_states))


def _activate_fla_inputs(package, arguments):
    """Do what fla's `use_..._in_kernel` options do, and give each head its own queries and keys."""
    assert arguments.use_qk_l2norm_in_kernel and arguments.use_gate_in_kernel
    assert arguments.use_beta_sigmoid_in_kernel and not arguments.allow_neg_eigval
    q, k, v = arguments.q, arguments.k, arguments.v
    assert len(q) == 1 and q.shape == k.shape and q.dtype == k.dtype == v.dtype in HALF_TYPES
    assert arguments.beta.shape == v.shape[:3]
    per_head = (q.shape[3],) if package == "kda" else ()
    assert arguments.g.shape == (*v.shape[:3], *per_head) and arguments.dt_bias.dim() == 1
    rate = arguments.A_log.exp().view(-1, *[1 for _ in per_head])
    forget = arguments.g.float() + arguments.dt_bias.view(arguments.g.shape[2:])
    floor = getattr(arguments, "lower_bound", None)
    assert not getattr(arguments, "safe_gate", False) or -5 <= floor < 0
    g = floor * (rate * forget).sigmoid() if floor else -rate * F.softplus(forget)
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return {"q": q, "k": k, "v": v, "g": g, "beta": arguments.beta.float().sigmoid()}


def _locate_fla_file(package, name):
    return importlib.metadata.distribution("fla-core").locate_file(f"fla/ops/{package}/{name}")


@cache
def _load_fla_file(package, name):
    """Run one file that needs only torch. Importing the whole of fla would take seconds."""
    return runpy.run_path(str(_locate_fla_file(package, name)))


@cache
def _read_fla_function(package):
    tree = ast.parse(_locate_fla_file(package, "chunk.py").read_text())
    return next(node for node in tree.body if getattr(node, "name", "") == f"chunk_{package}")


def _bind_fla_arguments(package, given):
    """Add the real function's defaults, and refuse an argument that it would silently ignore."""
    function = _read_fla_function(package)
    names = [argument.arg for argument in function.args.args]
    for name in given.keys() - names:
        assert f"kwargs.get({name!r}" in ast.unparse(function), f"fla ignores {name}"
    defaults = map(ast.literal_eval, reversed(function.args.defaults))
    return dict(zip(reversed(names), defaults, strict=False)) | given


@pytest.fixture
def libraries(monkeypatch, tmp_path):
    """Install the stand-ins, and give the start-up check an empty folder for its results."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stand_ins = StandIns()
    if ON_GPU:
        yield stand_ins
        return
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda _: True)
    for package in ("gated_delta_rule", "kda"):
        module = types.SimpleNamespace(
            **{f"chunk_{package}": partial(stand_ins.chunk_rule, package)}
        )
        monkeypatch.setitem(sys.modules, f"fla.ops.{package}", module)
    with torch.library._scoped_library("aten", "IMPL") as aten:
        with warnings.catch_warnings(action="ignore"):  # torch's own CPU kernel has no block scales
            aten.impl("_scaled_mm_v2.out", stand_ins.scaled_mm, "CPU", allow_override=True)
        aten.impl("mm.dtype_out", stand_ins.mm, "CPU")
        aten.impl("addmm.dtype_out", stand_ins.addmm, "CPU")
        aten.impl("_scaled_dot_product_cudnn_attention", stand_ins.cudnn_attention, "CPU")
        yield stand_ins


@pytest.fixture
def make_library_ops(make_ops, libraries):
    """Return a maker of `LibraryOps` whose libraries take over at a few tokens."""
    from kvspan.kernels.libraries.ops import LibraryOps
    from kvspan.kernels.libraries.trials import Thresholds, TokenRange

    thresholds = Thresholds(
        token_ranges=(TokenRange("few tokens", 1, 4), TokenRange("many tokens", 5, 8)),
        granule=2,
        min_fla_call=4,
        min_fla_segment=3,
    )
    return partial(LibraryOps, dtype=torch.float16, thresholds=thresholds)
