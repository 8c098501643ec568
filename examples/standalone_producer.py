"""A producer that is written from proto/producer.proto alone, and does not import kvspan.

    python -m grpc_tools.protoc -Iproto --python_out=STUBS --grpc_python_out=STUBS producer.proto
    PYTHONPATH=STUBS PRODUCER_TOKEN=... python examples/standalone_producer.py MODEL_FOLDER ROUTER

It serves any model of transformers that has only attention layers. ROUTER is the deployment's gRPC
HOST:PORT. If that is on another machine, add this machine's IP address as a third argument.
"""

import asyncio
import hashlib
import hmac
import os
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import producer_pb2 as pb
import producer_pb2_grpc as stubs
import torch
from transformers import AutoModelForCausalLM, DynamicCache

AUTHORIZATION = f"Bearer {os.environ['PRODUCER_TOKEN']}"
INSTANCE = secrets.token_hex(16)
REFUSALS = ("UNAUTHENTICATED", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "UNIMPLEMENTED")


class SpanSource(stubs.SpanSourceServicer):
    def __init__(self, folder: Path) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.thread = ThreadPoolExecutor(1)  # so that GetLoad is answered during a prompt

    @torch.no_grad()
    def prefill(self, token_ids: list[int]) -> tuple[pb.Manifest, list[torch.Tensor]]:
        cache = DynamicCache()  # Without a config it keeps every token, even in a window.
        self.model(torch.tensor([token_ids]), cache=cache, logits_to_keep=1)
        manifest = pb.Manifest(instance=INSTANCE)
        tensors = []
        for index, layer in enumerate(cache.layers):
            for name, tensor in (("key", layer.keys[0]), ("value", layer.values[0])):
                axes = ["head", "token", "dim"]
                manifest.entries.add(
                    layer=index, name=name, axes=axes, shape=tensor.shape, dtype="float32"
                )
                tensors.append(tensor)
        return manifest, tensors

    async def Export(self, requests: Any, context: Any) -> Any:
        await require_token(context)
        async for request in requests:
            if request.HasField("prompt"):
                job = self.thread.submit(self.prefill, list(request.prompt.token_ids))
                manifest, tensors = await asyncio.wrap_future(job)
                yield pb.ExportReply(manifest=manifest)
            else:
                parts = [tensors[s.entry][:, s.start : s.stop] for s in request.read.slices]
                yield pb.ExportReply(data=b"".join(part.numpy().tobytes() for part in parts))

    async def GetLoad(self, request: pb.LoadRequest, context: Any) -> pb.Load:
        await require_token(context)
        return pb.Load()


async def require_token(context: Any) -> None:
    given = dict(context.invocation_metadata()).get("authorization", "")
    if not hmac.compare_digest(given.encode(), AUTHORIZATION.encode()):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")


def describe_model(folder: Path) -> pb.ModelFiles:
    model = pb.ModelFiles(config=(folder / "config.json").read_bytes())
    for file in folder.glob("*.safetensors"):
        with file.open("rb") as stream:
            model.weight_digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return model


async def main(folder: Path, router: str, host: str = "127.0.0.1") -> None:
    server = grpc.aio.server()
    stubs.add_SpanSourceServicer_to_server(SpanSource(folder), server)
    port = server.add_insecure_port(f"{host}:0")
    await server.start()
    model = describe_model(folder)
    request = pb.JoinRequest(address=f"{host}:{port}", model=model, instance=INSTANCE)
    while True:
        try:
            async with grpc.aio.insecure_channel(router) as channel:
                join = stubs.DeploymentStub(channel).Join
                async for _ in join(request, metadata=[("authorization", AUTHORIZATION)]):
                    pass  # It is a prefill worker for as long as the call lasts.
            return await server.stop(None)
        except grpc.aio.AioRpcError as error:
            print(error.details(), file=sys.stderr)
            if error.code().name in REFUSALS:
                sys.exit(1)
            await asyncio.sleep(1)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), *sys.argv[2:]))
