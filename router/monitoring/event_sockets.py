"""The ZMQ sockets of the cache events: one that publishes batches, and one that replays them."""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import threading
from collections import deque

import zmq

from ...core.errors import ConfigError
from ...core.settings import RouterSettings

MAX_BACKLOG = 10_000  # the batches that are kept for a slow subscriber, and for replay
MAX_REPLAY_BYTES = 256 << 20
_MAX_REQUEST_BYTES = 4096  # which ZMQ's own handshake must fit too
_END_OF_REPLAY = (b"", (-1).to_bytes(8, "big", signed=True), b"")

_Batch = tuple[bytes, bytes, bytes]  # the topic, the sequence number and the payload


class EventSockets:
    """Numbers batches, publishes them, and keeps the latest for replay. `send` never blocks."""

    def __init__(self, settings: RouterSettings) -> None:
        check_event_settings(settings)
        assert settings.cache_events
        self._sequence_numbers = itertools.count()
        self._kept: deque[_Batch] = deque()
        self._kept_bytes = 0
        self._replays = settings.cache_events_replay is not None
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._publisher = self._context.socket(zmq.PUB)
        try:
            self._publisher.setsockopt(zmq.SNDHWM, MAX_BACKLOG)
            _bind(self._publisher, "cache_events", settings.cache_events)
            if settings.cache_events_replay:
                self._start_replay(settings.cache_events_replay)
        except ConfigError:
            self._context.destroy()
            raise

    def send(self, topic: bytes, payload: bytes) -> None:
        batch = (topic, next(self._sequence_numbers).to_bytes(8, "big"), payload)
        if self._replays:  # first, so that whoever sees this batch can have it replayed
            self._keep(batch)
        self._publisher.send_multipart(batch)

    def close(self) -> None:
        self._publisher.close()
        self._context.term()  # which ends the replay thread, and waits for its socket to close

    def _keep(self, batch: _Batch) -> None:
        self._kept.append(batch)
        self._kept_bytes += len(batch[2])
        while len(self._kept) > MAX_BACKLOG or self._kept_bytes > MAX_REPLAY_BYTES:
            self._kept_bytes -= len(self._kept.popleft()[2])

    def _start_replay(self, endpoint: str) -> None:
        socket = self._context.socket(zmq.ROUTER)
        # A ROUTER socket drops what passes this mark, so leave room for a whole replay.
        socket.setsockopt(zmq.SNDHWM, 2 * MAX_BACKLOG)
        socket.setsockopt(zmq.MAXMSGSIZE, _MAX_REQUEST_BYTES)
        _bind(socket, "cache_events_replay", endpoint)
        threading.Thread(target=self._serve_replays, args=[socket], daemon=True).start()

    def _serve_replays(self, socket: zmq.Socket[bytes]) -> None:
        """Answer requests. Each is an empty frame, and the number of the first batch it wants."""
        with socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                client, *request = socket.recv_multipart()
                if [len(frame) for frame in request] != [0, 8]:
                    continue
                for batch in self._kept.copy():
                    if batch[1] >= request[1]:  # big-endian numbers compare as their bytes do
                        socket.send_multipart([client, b"", *batch], copy=False)
                socket.send_multipart([client, b"", *_END_OF_REPLAY])


def check_event_settings(settings: RouterSettings) -> None:
    """Raise ConfigError if the settings of the cache events are unsafe or incomplete."""
    for key in ("cache_events_replay", "cache_events_pod"):
        if getattr(settings, key) and not settings.cache_events:
            raise ConfigError(f"router.{key}: needs router.cache_events")
    if settings.cache_events_replay and settings.cache_events_replay == settings.cache_events:
        raise ConfigError("router.cache_events_replay: must differ from router.cache_events")
    for key in ("cache_events", "cache_events_replay"):
        endpoint = getattr(settings, key)
        if not endpoint:
            continue
        if not endpoint.startswith(("tcp://", "ipc://")):
            raise ConfigError(f"router.{key}: expected tcp://HOST:PORT or ipc://PATH")
        if not (settings.allow_no_key or _is_local(endpoint)):
            raise ConfigError(
                f"router.{key}: the events hold prompts' tokens, and {endpoint} would give "
                "them to anyone who connects. Use tcp://127.0.0.1:PORT or ipc://PATH, "
                "or set router.allow_no_key"
            )


def _bind(socket: zmq.Socket[bytes], key: str, endpoint: str) -> None:
    socket.setsockopt(zmq.IPV6, "[" in endpoint)
    try:
        socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
    except zmq.ZMQError as error:
        socket.close()
        problem = f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}"
        raise ConfigError(f"router.{key}: {problem}") from None


def _is_local(endpoint: str) -> bool:
    scheme, _, address = endpoint.partition("://")
    host = address.rpartition(":")[0].strip("[]")
    try:
        return scheme == "ipc" or host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
