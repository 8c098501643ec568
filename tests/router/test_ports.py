"""A router's ports are kept for it while Ray's processes choose theirs."""

import asyncio
import socket

import grpc
import pytest

from kvspan.router.ports import bind_grpc, bind_http, find_unused_ports, reserve_ports

HOST = "127.0.0.1"


@pytest.mark.parametrize("shared", [False, True])
def test_a_reserved_port_is_taken_and_yet_a_router_can_listen_on_it(shared):
    ports = find_unused_ports(HOST, 0, 0)

    async def listen_with_grpc():
        server = grpc.aio.server(options=[("grpc.so_reuseport", int(shared))])
        port = bind_grpc(server, HOST, ports[1], credentials=None)
        await server.start()
        await server.stop(0)
        return port

    with reserve_ports(HOST, *ports):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind((HOST, ports[0]))
        assert find_unused_ports(HOST, *ports) == ports
        with bind_http(HOST, ports[0], shared), socket.create_connection((HOST, ports[0])):
            assert asyncio.run(listen_with_grpc()) == ports[1]
