"""Registers the gRPC services that clients call."""

from __future__ import annotations

import grpc
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from ...proto import router_pb2, router_pb2_grpc
from ..service import RouterService
from .router import RouterRpc
from .vllm import VllmEngineRpc


def add_client_services(server: grpc.aio.Server, service: RouterService) -> list[str]:
    """Add both client services. Returns their full names, for health checks and reflection."""
    router_pb2_grpc.add_RouterServicer_to_server(RouterRpc(service), server)
    vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(VllmEngineRpc(service), server)
    names = []
    for file in (router_pb2.DESCRIPTOR, vllm_engine_pb2.DESCRIPTOR):
        names += [descriptor.full_name for descriptor in file.services_by_name.values()]
    return names
