"""One router's connections to the others of its deployment."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import grpc

from ...core import wire
from ...core.aio import cancel_and_wait
from ...core.messages import HEARTBEAT_SECONDS
from ..dispatch.dispatcher import Dispatcher
from ..monitoring.ledger import Ledger
from ..placement.sharing import RouteEvent, SharedPlacement
from .messages import SERVICE, RouterUpdate, Tally
from .producers import SharedProducers

log = logging.getLogger(__name__)

_CALL_SECONDS = 2
_UPDATE_GAP_SECONDS = 0.002  # so that a busy router sends many routes in each update
_MAX_BACKLOG = 100_000  # route events. A follower that is this far behind starts afresh


class _Sibling:
    """The channel to another router."""

    def __init__(self, address: str, secret: str) -> None:
        self.address = address
        self.channel = grpc.aio.insecure_channel(address, options=wire.OPTIONS)
        self._metadata = wire.secret_metadata(secret)

    def follow(self) -> grpc.aio.UnaryStreamCall:
        method = self.channel.unary_stream(
            f"/{SERVICE}/Follow", wire.encode, wire.decoder(RouterUpdate)
        )
        return method(None, metadata=self._metadata)

    async def call(self, name: str, request: Any, reply_type: type) -> Any:
        method = self.channel.unary_unary(
            f"/{SERVICE}/{name}", wire.encode, wire.decoder(reply_type)
        )
        return await method(request, metadata=self._metadata, timeout=_CALL_SECONDS)


class RouterGroup:
    """Serves the other routers, and follows each of them. messages.py describes the calls.

    `tally` takes another router's ledger, and returns this router's state and ledger.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        placement: SharedPlacement,
        producers: SharedProducers,
        tally: Callable[[Ledger], Tally],
        secret: str,
    ) -> None:
        self._dispatcher = dispatcher
        self._placement = placement
        self._producers = producers
        self._tally = tally
        self._secret = secret
        self._server: grpc.aio.Server | None = None
        self._siblings: dict[int, _Sibling] = {}  # by replica number
        self._tasks: dict[int, asyncio.Task[None]] = {}  # each runs `_follow`
        self._lock = asyncio.Lock()

    async def listen(self, host: str) -> str:
        """Listen on a free port, and return the HOST:PORT."""
        unary = grpc.unary_unary_rpc_method_handler
        stream = grpc.unary_stream_rpc_method_handler
        methods = {
            "Follow": stream(self._serve_follow, wire.decoder(None), wire.encode),
            "Tally": unary(self._serve_tally, wire.decoder(Ledger), wire.encode),
            "Abort": unary(self._serve_abort, wire.decoder(str), wire.encode),
        }
        handler = grpc.method_handlers_generic_handler(SERVICE, methods)
        self._server = grpc.aio.server(handlers=[handler], options=wire.OPTIONS)
        port = self._server.add_insecure_port(f"{host}:0")
        await self._server.start()
        return f"{host}:{port}"

    async def set_siblings(self, addresses: dict[int, str]) -> None:
        """Follow exactly these routers, which are given by replica number."""
        async with self._lock:
            for replica, sibling in list(self._siblings.items()):
                if addresses.get(replica) != sibling.address:
                    del self._siblings[replica]
                    await cancel_and_wait([self._tasks.pop(replica)])
                    await self._forget(replica)
                    await sibling.channel.close()
            for replica in addresses.keys() - self._siblings.keys():
                self._siblings[replica] = _Sibling(addresses[replica], self._secret)
                self._tasks[replica] = asyncio.create_task(self._follow(replica))

    async def exchange_ledgers(self, ledger: Ledger) -> list[Tally]:
        """Give the others our ledger, and return the tally of each that answers."""
        return await self._call_all("Tally", ledger, Tally)

    async def abort(self, request_id: str) -> bool:
        """Abort a request on the other routers. Returns whether any ran it."""
        return any(await self._call_all("Abort", request_id, bool))

    async def close(self) -> None:
        await self.set_siblings({})
        if self._server:
            await self._server.stop(None)

    async def _call_all(self, name: str, request: Any, reply_type: type) -> list[Any]:
        calls = [sibling.call(name, request, reply_type) for sibling in self._siblings.values()]
        replies = await asyncio.gather(*calls, return_exceptions=True)
        return [reply for reply in replies if isinstance(reply, reply_type)]

    async def _follow(self, replica: int) -> None:
        """Apply a router's updates until cancelled, and begin again whenever its stream ends."""
        sibling = self._siblings[replica]
        while True:
            call = sibling.follow()
            try:
                async for update in call:
                    self._placement.follow(replica, update.routes)
                    self._dispatcher.queued_elsewhere[replica] = update.num_queued
                    if update.producers is not None:
                        await self._producers.mirror(replica, update.producers)
            except grpc.aio.AioRpcError:
                pass  # the supervisor reports a router that has failed
            except Exception:
                log.exception("cannot follow router %d", replica)
            finally:
                call.cancel()
            await self._forget(replica)
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _forget(self, replica: int) -> None:
        self._placement.forget_router(replica)
        self._dispatcher.queued_elsewhere.pop(replica, None)
        await self._producers.mirror(replica, [])

    async def _serve_follow(self, _: None, context: Any) -> None:
        await wire.require_secret(context, self._secret)
        loop = asyncio.get_running_loop()
        backlog = self._placement.current_events()
        has_news = asyncio.Event()
        is_behind = False

        def add_event(event: RouteEvent) -> None:
            nonlocal is_behind
            is_behind = is_behind or len(backlog) >= _MAX_BACKLOG
            if not is_behind:
                backlog.append(event)
                has_news.set()

        self._placement.listeners.append(add_event)
        heartbeat_at = 0.0
        try:
            while not is_behind:
                producers = None
                if loop.time() >= heartbeat_at:
                    heartbeat_at = loop.time() + HEARTBEAT_SECONDS
                    producers = self._producers.list_joined()
                update = RouterUpdate(backlog.copy(), self._dispatcher.num_queued, producers)
                backlog.clear()
                has_news.clear()
                await context.write(update)
                await asyncio.sleep(_UPDATE_GAP_SECONDS)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(heartbeat_at):
                        await has_news.wait()
        finally:
            self._placement.listeners.remove(add_event)

    async def _serve_tally(self, ledger: Ledger, context: Any) -> Tally:
        await wire.require_secret(context, self._secret)
        return self._tally(ledger)

    async def _serve_abort(self, request_id: str, context: Any) -> bool:
        await wire.require_secret(context, self._secret)
        return self._dispatcher.abort(request_id)
