"""The gRPC services that clients call."""

from __future__ import annotations

import grpc

from ..proto import router_pb2, router_pb2_grpc
from .grpc_front import GrpcFront
from .service import Service


def add_client_services(server: grpc.aio.Server, service: Service) -> list[str]:
    """Returns their full names, for health and reflection."""
    router_pb2_grpc.add_RouterServicer_to_server(GrpcFront(service), server)
    return [router_pb2.DESCRIPTOR.services_by_name["Router"].full_name]
