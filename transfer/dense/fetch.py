"""`kvspan.fetch_span`, which has a deployment prefill for a program that decodes elsewhere."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from torch import Tensor

from ...core.channels import Tls, bearer_metadata, open_channel
from ...core.process import LoopThread
from ...proto import producer_pb2 as pb
from ...proto.producer_pb2_grpc import DeploymentStub
from ..protocol import Deadlines
from .cache import DenseCache
from .client import request_span


def fetch_span(
    address: str, token_ids: Sequence[int], *, token: str, cache_salt: str = "", tls: Tls = False
) -> list[dict[str, Tensor]]:
    """Return the cache of exactly these tokens, from the deployment at a gRPC address.

    The result has each layer's tensors by name, as `import_dense` takes them. A window holds only
    the tokens that the next one attends to. `token` is the deployment's `router.producer_token`.

    Raises `grpc.RpcError` if the router refuses, and SpanError if the span does not arrive.
    """
    prompt = pb.SpanRequest(token_ids=token_ids, cache_salt=cache_salt)
    with open_channel(address, tls) as channel:
        located = DeploymentStub(channel).Locate(
            prompt, metadata=bearer_metadata(token), timeout=Deadlines.read
        )

    async def download() -> DenseCache:
        worker = located.address
        async with request_span(worker, worker, token, prompt, Deadlines()) as call:
            return await call.download()

    # A loop of its own, since the caller's thread may be running one.
    with contextlib.closing(LoopThread("kvspan-fetch")) as loop:
        return loop.run(download()).by_layer()
