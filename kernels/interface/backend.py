"""How a back end runs a step: capturing it, running other code within it, and counting launches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...core.cores import CoreSharing
from ...core.messages import LibraryCheck
from .inputs import ForwardBatch, HostLengths


@dataclass
class LaunchCounts:
    """What ops have queued on a device."""

    graphs: int = 0
    kernels: Counter[str] = field(default_factory=Counter)  # by name, inside graphs or not


class Backend:
    """What a back end has besides its ops: its properties, and the means to capture a step."""

    name: str
    device: torch.device
    dtype: torch.dtype  # weights are rounded to this
    activation_dtype: torch.dtype
    num_threads: int = 1  # CPU threads that the next op may use
    cores: CoreSharing | None = None  # if set, a back end may use its share of these instead
    token_minor: frozenset[str] = frozenset()  # cached tensors to store as [width][row] in a page
    uses_buckets: bool = False  # whether steps are padded to a few shapes, which are all captured
    captures_ahead: bool = False  # whether those are captured at start-up, and not on first use
    # Whether to stack a shared expert with the routed ones. That saves launches, but gives one
    # expert far more tokens than the others.
    stacks_shared_expert: bool = False
    has_libraries: bool = False  # whether `try_libraries` has any to try

    def relax_batch_invariance(self) -> None:
        """From now on, let an op order its sums to suit the batch, where that is faster."""

    def count_launches(self, counts: LaunchCounts | None) -> None:
        """Add what this thread launches from now on to `counts`. Only a GPU back end counts."""

    def capture(self, run_ops: Callable[[], Any]) -> Callable[[], Any]:
        """Return a callable with the effect of `run_ops()`, at less cost if the back end can.

        `run_ops` must do nothing but call this back end, with the same tensors each time. It may be
        called one extra time to record it, which changes no tensor.
        """
        return run_ops

    def try_libraries(self, run_ops: Callable[[], Any]) -> list[LibraryCheck]:
        """Try each library call that could compute an op of `run_ops`, against our own kernel.

        `run_ops` is a largest step. It only shows the layers' shapes: none of its ops is run.
        """
        return []

    def use_libraries(self, calls: Mapping[str, str]) -> None:
        """From now on, use these library calls, by shape. No step may have been captured yet."""

    def prepare(self, batch: ForwardBatch, host: HostLengths) -> None:
        """Do the host's work for the next forward pass, such as planning a library's kernels.

        It is called before every pass, outside any graph. `host` has that pass's lengths.
        """

    def call(self, name: str, code: Callable[[], Any], launches: int = 1) -> None:
        """Run torch code as one op, inside the step's graph. It launches `launches` kernels.

        A graph repeats the kernels of `code` but not its Python. So `code` must not synchronise
        with the host, and must leave its results in tensors that existed before.
        """
        self.eager(code)

    def eager(self, code: Callable[[], Any]) -> None:
        """Run Python code at this place in every replay. On a GPU, this cuts the graph in two."""
        code()
