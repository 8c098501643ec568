"""A request that its client resumes on another router must end as if nothing had happened."""

import asyncio
import contextlib
import random

import grpc
import pytest

from kvspan.core.messages import Peer
from kvspan.core.settings import RouterSettings
from kvspan.proto import router_pb2 as pb
from kvspan.router import client as client_module
from kvspan.router.client import AsyncClient, Client
from kvspan.router.server import RouterServer, ServedModel
from support import zoo
from support.scripted import deploy
from support.workers import SECRET, in_loop, node, tokens

SAMPLED = dict(max_tokens=60, temperature=1.0, seed=7, n=3, logprobs=2)


class CuttingProxy:
    """Leads each connection to the next router, and cuts it after some bytes of its replies."""

    def __init__(self, ports):
        self.num_connections = 0
        self._ports = ports
        self._rng = random.Random(0)

    async def serve(self, client_reader, client_writer):
        self.num_connections += 1
        port = self._ports[self.num_connections % len(self._ports)]
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        requests = asyncio.create_task(self._copy(client_reader, writer, 1 << 30))
        await self._copy(reader, client_writer, self._rng.randint(3000, 6000))
        requests.cancel()
        writer.close()
        client_writer.close()

    async def _copy(self, reader, writer, num_bytes):
        with contextlib.suppress(ConnectionError):
            while num_bytes and (data := await reader.read(num_bytes)):
                num_bytes -= len(data)
                writer.write(data)


def join_replies(replies):
    """Return each choice's text, tokens, ending and prompt logprobs, and all the logprobs."""
    choices = {}
    logprobs = []
    for index in sorted({reply.choice for reply in replies}):
        own = [reply for reply in replies if reply.choice == index]
        choices[index] = (
            "".join(reply.text for reply in own),
            [token for reply in own for token in reply.token_ids],
            [(r.finish_reason, r.usage.completion_tokens) for r in own if r.finish_reason],
            [entry.token_id for reply in own for entry in reply.prompt_logprobs],
        )
        entries = [entry for reply in own for entry in reply.logprobs]
        logprobs += [each.logprob for entry in entries for each in (entry, *entry.top)]
    return choices, logprobs


async def collect(client, options):
    return join_replies([reply async for reply in client.generate(tokens(20), **options)])


@in_loop
async def test_answers_are_the_same_however_often_their_router_is_lost(monkeypatch):
    monkeypatch.setattr(client_module, "RETRY_SECONDS", 0.01)
    folder = zoo.tiny("qwen3_5_text", tokenizer=True, vocab_size=512)
    settings = RouterSettings(http_port=0, grpc_port=0)
    async with contextlib.AsyncExitStack() as stack:
        worker = await stack.enter_async_context(node(folder, transport=False))
        ports = []
        for _ in range(2):
            router = RouterServer(ServedModel("tiny", folder, 512, 512), settings, SECRET)
            stack.push_async_callback(router.stop)
            ports.append((await router.start())[1])
            await router.attach([Peer("decode", 0, worker.peer.address)])
        proxy = CuttingProxy(ports)
        server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
        stack.callback(server.close)
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        direct = await stack.enter_async_context(AsyncClient(f"127.0.0.1:{ports[0]}"))
        broken = await stack.enter_async_context(AsyncClient(address))

        plain, _ = await collect(direct, SAMPLED | dict(ignore_eos=True))
        text = plain[0][0]
        # The first never matches, but holds text back for most of the answer.
        stops = [text[2:] + "!", plain[1][0][20:40]]
        for options in [
            dict(ignore_eos=True, stop=stops),
            dict(regex="([0-9][a-z][A-Z]){8,30}"),
            dict(frequency_penalty=0.7, repetition_penalty=1.3, min_tokens=50),
            dict(prompt_logprobs=True, ignore_eos=True),
        ]:
            options = SAMPLED | options
            expected, expected_logprobs = await collect(direct, options)
            num_connections = proxy.num_connections
            choices, logprobs = await collect(broken, options)
            assert proxy.num_connections > num_connections
            assert choices == expected
            assert logprobs == pytest.approx(expected_logprobs, abs=2e-3)
            if "stop" in options:
                assert [ending[0][0] for _, _, ending, _ in choices.values()][:2] == [
                    "length",
                    "stop",
                ]

        def ask_without_a_seed():
            with Client(address) as client:
                stream = client.generate(tokens(20), **SAMPLED | dict(seed=None))
                return join_replies(list(stream))[0], stream._progress.request.sampling.seed

        choices, seed = await asyncio.to_thread(ask_without_a_seed)
        assert choices == (await collect(direct, SAMPLED | dict(seed=seed)))[0]
        await worker.idle()


def test_a_resume_that_cannot_be_the_same_request_is_refused():
    with deploy() as served:
        served.decode.script = [500, 501, 502, 503]
        first, *_ = served.client.generate([5, 6], max_tokens=4)
        stop = served.router._service.tokenizer.text_bytes(501).decode()

        def resume(choices, prompt=(5, 6), key=first.resume_key, **sampling):
            request = pb.GenerateRequest(
                token_ids=pb.TokenIds(ids=prompt),
                sampling=pb.SamplingOptions(max_tokens=4, **sampling),
                resume=pb.Resume(key=key, choices=choices),
            )
            return [token for r in served.client._stub.Generate(request) for token in r.token_ids]

        begun = pb.ResumedChoice(token_ids=[500, 501])
        assert resume([begun, pb.ResumedChoice(finished=True)], n=2) == [502, 503]
        assert served.dispatcher.num_queued == 0
        for cause, choices, changes in [
            ("the model or the prompt is not", [begun], dict(prompt=[5, 7])),
            ("resume.key: is required", [begun], dict(key=b"")),
            ("has 1 entries, but n is 2", [begun], dict(n=2)),
            ("nothing to resume", [pb.ResumedChoice(finished=True)], {}),
            ("token ids go from 0", [pb.ResumedChoice(token_ids=[-1])], {}),
            ("reach max_tokens", [pb.ResumedChoice(token_ids=[500] * 4)], {}),
            ("hold a stop token", [begun], dict(stop_token_ids=[501])),
            ("hold a stop string", [begun], dict(stop=[stop])),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                resume(choices, **changes)


def test_a_resume_replaces_its_own_earlier_call_and_no_other_request():
    with deploy() as served:
        served.decode.script = [500]  # and then the request stays running

        def resume(prompt):
            request = pb.GenerateRequest(
                token_ids=pb.TokenIds(ids=prompt),
                request_id="same",
                sampling=pb.SamplingOptions(max_tokens=1),
                resume=pb.Resume(choices=[pb.ResumedChoice()]),
            )
            return [reply.finish_reason for reply in served.client._stub.Generate(request)]

        with served.client.generate([5, 6], request_id="same") as earlier:
            next(earlier)
            with pytest.raises(grpc.RpcError, match="has this id already"):
                resume([5, 7])
            assert resume([5, 6]) == ["length"]
            assert next(earlier).finish_reason == "abort"
