"""Checks a new producer, by comparing its span of one short prompt with this worker's own."""

from __future__ import annotations

import asyncio
import random
import secrets

from torch import Tensor

from ..cache.keys import TokenChain
from ..core.messages import Peer
from ..core.prompt import Prompt
from ..engine.imports.peers import Peers
from ..proto import producer_pb2 as pb
from ..transfer.dense.cache import DenseCache
from ..transfer.dense.client import ExportInterrupted, request_span
from ..transfer.span.dense import check_dense_entries
from ..transfer.span.manifest import SpanError
from .dense_export import compute_dense

_NUM_TOKENS = 99  # Enough to turn many of RoPE's pairs, and no multiple of any block size.
# Rounding to bfloat16 or fp8 gives a few hundredths. Unrelated values give about 1.4.
_MAX_ERROR = 0.25
_MAX_TOKEN_ERROR = 0.5  # A token that was never written gives about 1.


async def check_producer(peers: Peers, producer: Peer) -> str | None:
    """Return what is wrong with a producer's spans. Raise ExportInterrupted if it cannot tell."""
    config = peers.worker.config
    token = config.options.producer_token
    assert token
    length = min(_NUM_TOKENS, config.max_model_len - 1)
    tokens = random.Random(0).choices(range(config.source.spec.vocab_size), k=length)
    # With a new salt, neither side can answer from a cache that some producer has filled.
    prompt = Prompt(tokens, salt=secrets.token_hex(16))
    span = peers.worker.describe_span(TokenChain(config.identity, prompt), length)
    request = pb.SpanRequest(token_ids=tokens, cache_salt=prompt.salt)
    try:
        async with request_span(
            producer.name, producer.address, token, request, peers.deadlines, producer.instance
        ) as call:
            check_dense_entries(call.entries, span)
            theirs = await call.download()
    except ExportInterrupted:
        raise
    except SpanError as error:
        return str(error)
    ours = await compute_dense(peers, prompt)
    return await asyncio.to_thread(find_difference, theirs, ours)


def find_difference(theirs: DenseCache, ours: DenseCache) -> str | None:
    """Name the first tensor in which two spans differ by more than rounding."""
    their_layers = theirs.by_layer()
    for entry, expected in zip(ours.entries, ours.tensors, strict=True):
        num_rows = expected.shape[1]
        if not num_rows:
            continue
        where = f"layer {entry.layer} {entry.name}"
        actual = their_layers[entry.layer][entry.name][:, -num_rows:]
        if not actual.isfinite().all():
            return f"{where}: not all of its values are finite"
        errors = relative_errors(actual, expected)
        # The median passes over tokens that rounding has sent to other experts.
        error = float(errors.median())
        if error > _MAX_ERROR:
            return (
                f"{where}: differs from the deployment's own by {error:.0%}. Check the order of "
                "its axes, RoPE's convention and the weights"
            )
        # No expert comes before the first layer, so each of its tokens must be right.
        if entry.layer == 0 and errors.max() > _MAX_TOKEN_ERROR:
            return (
                f"{where}: row {entry.first_row + int(errors.argmax())} differs from the "
                f"deployment's own by {float(errors.max()):.0%}. Check how its pages are read"
            )
    return None


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each token's relative error in tensors [heads, tokens, ...].

    Each channel counts alike, since a trained model's keys have a few huge ones that RoPE hardly
    turns.
    """
    expected = expected.flatten(2).float()
    scales = expected.square().mean((0, 1)).sqrt()
    scales = scales.clamp(min=max(float(scales.median()), 1e-3 * float(scales.max()), 1e-20))
    errors = (actual.flatten(2).float() - expected) / scales
    return errors.square().mean((0, 2)).sqrt()
