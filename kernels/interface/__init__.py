"""The ops that models, the sampler and KV transfer are built from.

ops.py declares them. kernels/reference.py implements each in plain torch, and so defines its
values.

Shapes: T tokens in the step, S sequences, H heads, D head size, K inputs, N outputs, V vocabulary,
E experts, C experts chosen per token, R rows in a page.

Every back end keeps these rules:

- An op writes into tensors that the caller owns, and never synchronises with the host. Anything
  that differs between two steps of the same shape is read from tensors.
- A token's result does not depend on the other sequences in the batch, unless `use_libraries` or
  `relax_batch_invariance` has allowed it.
- Sums are float32. An activation is float32 or `Ops.activation_dtype`, and may be a slice of a
  wider buffer: its last dimension is contiguous, and the others have any stride.
- Cache rows that a token may not attend to can hold any bits, NaN included, and stale block table
  entries may point anywhere. Neither may affect a result.
- Padding is a token or sequence whose request slot is negative. It touches no page, and its output
  is unspecified.
- An output overlaps no input, unless its op allows it.
"""

from .backend import LaunchCounts
from .inputs import (
    AttentionMask,
    Convolution,
    ForwardBatch,
    HostLengths,
    PagedCache,
    SamplingMetadata,
    StagedRows,
)
from .ops import Activation, LatentMaps, Ops, PackedWeight, SortedTokens, WeightStack

__all__ = [
    "Activation",
    "AttentionMask",
    "Convolution",
    "ForwardBatch",
    "HostLengths",
    "LatentMaps",
    "LaunchCounts",
    "Ops",
    "PackedWeight",
    "PagedCache",
    "SamplingMetadata",
    "SortedTokens",
    "StagedRows",
    "WeightStack",
]
