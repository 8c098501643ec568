"""gRPC's channels and servers in memory. Messages are really encoded, and arrive after a delay.

Each direction of a call keeps its order, as in gRPC. Nothing orders two different calls.
"""

import asyncio
import contextlib
import itertools
import zlib
from types import SimpleNamespace
from unittest import mock

import grpc
from grpc.aio import EOF

from .loop import current_process


def _rpc_error(details, code=grpc.StatusCode.UNAVAILABLE):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class Network:
    """All the servers and open calls. `checksum` covers every message and its time of arrival."""

    def __init__(self, rng, latency):
        self.rng = rng
        self.servers = {}  # by address
        self.calls = {}  # those whose server side has not ended, oldest first
        self.checksum = 0
        self.ports = itertools.count(1)
        self._latency = latency

    @contextlib.contextmanager
    def replacing_grpc(self):
        with (
            mock.patch("grpc.aio.server", lambda **_: _Server(self)),
            mock.patch("grpc.aio.insecure_channel", lambda address, **_: _Channel(self, address)),
        ):
            yield

    def draw_delay(self):
        """Draw a delay. A few are long enough for many steps to overtake the message."""
        scale = 30 if self.rng.random() < 0.03 else 1
        return scale * self._latency * self.rng.random()

    def disconnect(self, process):
        """Close the sockets of a process that has died."""
        for address, server in list(self.servers.items()):
            if server.process is process:
                del self.servers[address]
        for call in list(self.calls):
            if process in (call.client_process, call.server_process):
                call.reset()


class _Pipe:
    """One direction of a call."""

    def __init__(self, network):
        self._network = network
        self._last_arrival = 0.0

    def send(self, deliver, item=None):
        loop = asyncio.get_running_loop()
        network = self._network
        self._last_arrival = max(self._last_arrival + 1e-9, loop.time() + network.draw_delay())
        data = item if isinstance(item, bytes) else b""
        network.checksum = zlib.crc32(data + repr(self._last_arrival).encode(), network.checksum)
        loop.call_outside(self._last_arrival, deliver, item)


class _Server:
    def __init__(self, network):
        self.process = current_process()
        self._network = network
        self._address = None
        self._handlers = []

    def add_generic_rpc_handlers(self, handlers):
        self._handlers += handlers

    def add_insecure_port(self, address):
        port = next(self._network.ports)
        self._address = f"{address.removesuffix(':0')}:{port}"
        return port

    def find_handler(self, method):
        return self._handlers[0].service(SimpleNamespace(method=method))

    async def start(self):
        self._network.servers[self._address] = self

    async def stop(self, grace):
        self._network.servers.pop(self._address, None)
        await asyncio.sleep(grace or 0)
        for call in list(self._network.calls):
            if call.server_process is self.process:
                call.reset()


class _Channel:
    def __init__(self, network, address):
        self._network = network
        self._address = address
        self._calls = []

    def stream_stream(self, method, encode, decode):
        def start(metadata):
            call = _Call(self._network, self._address, method, metadata, encode, decode)
            self._calls.append(call)
            return call

        return start

    def unary_unary(self, method, encode, decode):
        async def invoke(request, metadata, timeout):
            call = self.stream_stream(method, encode, decode)(metadata)
            try:
                async with asyncio.timeout(timeout):
                    await call.write(request)
                    return await call.read()
            except TimeoutError:
                raise _rpc_error("Deadline Exceeded", grpc.StatusCode.DEADLINE_EXCEEDED) from None

        return invoke

    async def close(self):
        for call in self._calls:
            call.cancel()


class _Call:
    """A call, with the client's methods. As in gRPC, reading a cancelled one raises that."""

    def __init__(self, network, address, method, metadata, encode, decode):
        self.method = method
        self.client_process = current_process()
        self.server_process = None
        self._network = network
        self._encode = encode
        self._decode = decode
        self._upstream = _Pipe(network)
        self._downstream = _Pipe(network)
        self._requests = asyncio.Queue()
        self._replies = asyncio.Queue()  # ends with the status
        self._status = None  # EOF or an exception, once the client knows that the call is over
        self._handler_task = None
        network.calls[self] = None
        self._upstream.send(lambda _: self._connect(address, metadata))

    async def write(self, message):
        if self._status is not None:
            raise asyncio.InvalidStateError("RPC already finished.")
        self._upstream.send(self._requests.put_nowait, self._encode(message))
        with self._cancelled_with_its_task():
            await asyncio.sleep(self._network.draw_delay() / 4)

    async def read(self):
        with self._cancelled_with_its_task():
            reply = await self._replies.get()
        if isinstance(reply, bytes):
            return self._decode(reply)
        self._replies.put_nowait(reply)
        if reply is EOF:
            return EOF
        raise reply

    def __aiter__(self):
        return self

    async def __anext__(self):
        reply = await self.read()
        if reply is EOF:
            raise StopAsyncIteration
        return reply

    def cancel(self):
        if self._status is None:
            self._set_status(asyncio.CancelledError())
            self._hang_up()

    def reset(self):
        """Break the connection. Each side finds out in its own time."""
        self._downstream.send(self._set_status, _rpc_error("Socket closed"))
        self._hang_up()

    @contextlib.contextmanager
    def _cancelled_with_its_task(self):
        try:
            yield
        except asyncio.CancelledError:
            self.cancel()
            raise

    def _set_status(self, status):
        if self._status is None:
            self._status = status
            self._replies.put_nowait(status)

    def _hang_up(self):
        """End the server's side. Its handler may read the end before it is cancelled."""
        if self._network.rng.random() < 0.5:
            self._upstream.send(self._requests.put_nowait, EOF)
        self._upstream.send(self._cancel_handler)

    def _cancel_handler(self, _):
        self._network.calls.pop(self, None)
        if self._handler_task:
            self._handler_task.cancel()

    def _connect(self, address, metadata):
        server = self._network.servers.get(address)
        if server is None:
            self._end(_rpc_error("Connection refused"))
            return
        self.server_process = server.process
        handler = server.find_handler(self.method)
        self._handler_task = server.process.spawn(self._serve(handler, metadata))

    async def _serve(self, handler, metadata):
        async def read():
            request = await self._requests.get()
            return request if request is EOF else handler.request_deserializer(request)

        async def write(message):
            self._downstream.send(self._replies.put_nowait, handler.response_serializer(message))
            await asyncio.sleep(self._network.draw_delay() / 4)

        context = SimpleNamespace(read=read, write=write, invocation_metadata=lambda: metadata)
        try:
            if handler.stream_stream:
                await handler.stream_stream(None, context)
            elif (request := await read()) is not EOF:
                await write(await handler.unary_unary(request, context))
            self._end(EOF)
        except ConnectionError as error:  # a rank is gone
            self._end(_rpc_error(repr(error), grpc.StatusCode.UNKNOWN))
        except Exception as error:
            asyncio.get_running_loop().fail(error)

    def _end(self, status):
        self._network.calls.pop(self, None)
        self._downstream.send(self._set_status, status)
