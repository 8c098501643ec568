"""A client's side of resuming a request whose router was lost. docs/grpc.md has the protocol."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterable
from typing import Any

import grpc

from ..core.channels import ACCEPTED_METADATA, FINAL_METADATA
from ..proto import router_pb2 as pb

RETRY_SECONDS = 0.25
_MAX_OUTAGE_SECONDS = 60  # for which an accepted request waits for another router
_MAX_CONNECT_RETRIES = 4  # of a request that no router has accepted, since one may have been dying
_MAX_LOSSES = 5  # of routers in a row with no reply between, so that no request can kill them all


class StreamProgress:
    """What a client has received of one request, and whether to send it again after an error."""

    def __init__(self, request: pb.GenerateRequest, timeout: float | None) -> None:
        if not request.sampling.HasField("seed"):
            request.sampling.seed = secrets.randbits(63)  # or each router would draw its own
        self.request = request
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._key = b""
        self._token_ids: dict[int, list[int]] = {}  # by choice
        self._finished: set[int] = set()
        self._lost_at: float | None = None  # when the latest router that accepted it was lost
        self._num_losses = 0
        self._num_connect_retries = 0

    @property
    def timeout(self) -> float | None:
        """The seconds that are left for the whole request."""
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    @property
    def is_complete(self) -> bool:
        return len(self._finished) == self._num_choices

    def record(self, reply: pb.GenerateReply) -> None:
        self._num_losses = 0
        if reply.choice not in self._token_ids:
            self._token_ids[reply.choice] = []
            self._key = reply.resume_key
        self._token_ids[reply.choice] += reply.token_ids
        if reply.finish_reason:
            self._finished.add(reply.choice)

    def prepare_retry(self, error: Any) -> bool:
        """Return whether to send `request` again after this RpcError, and bring it up to date."""
        is_unavailable = error.code() == grpc.StatusCode.UNAVAILABLE
        is_lost = is_unavailable and not _contains(error.trailing_metadata(), FINAL_METADATA)
        if _contains(error.initial_metadata(), ACCEPTED_METADATA):
            self._lost_at = time.monotonic()
            self._num_losses += 1
            self._write_resume()
            return is_lost and self._num_losses <= _MAX_LOSSES
        if self._lost_at is not None:
            self._write_resume()  # so that no reply can come twice, whatever the headers said
            # The next router may be starting, or full of the other requests that are resuming.
            is_busy = is_unavailable or error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            return is_busy and time.monotonic() - self._lost_at < _MAX_OUTAGE_SECONDS
        self._num_connect_retries += 1
        # Replies without the mark of acceptance come from a release that cannot resume.
        return is_lost and not self._token_ids and self._num_connect_retries <= _MAX_CONNECT_RETRIES

    @property
    def _num_choices(self) -> int:
        return self.request.sampling.n or 1

    def _write_resume(self) -> None:
        choices = [
            pb.ResumedChoice(token_ids=self._token_ids.get(index), finished=index in self._finished)
            for index in range(self._num_choices)
        ]
        self.request.resume.CopyFrom(pb.Resume(key=self._key, choices=choices))


def _contains(metadata: Iterable[Any] | None, entry: tuple[str, str]) -> bool:
    return any(tuple(other) == entry for other in metadata or ())
