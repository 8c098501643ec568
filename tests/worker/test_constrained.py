"""Grammars hold on real workers from the first token, across a KV transfer and a failover."""

import asyncio
import json
import time

import jsonschema
import numpy as np
import openai
import pytest

from kvspan.core.grammar import GrammarCompiler
from kvspan.core.messages import Peer
from kvspan.core.settings import RouterSettings
from kvspan.router.server import RouterServer, ServedModel
from support import zoo
from support.workers import SECRET, in_loop, node, until

VOCAB_SIZE = 49152
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{12}-[0-9]{12}$"},
        "note": {"type": "string", "maxLength": 12},
        "marks": {"type": "array", "items": {"enum": ["é🦜", 7]}, "minItems": 2, "maxItems": 4},
    },
    "required": ["code", "note", "marks"],
    "additionalProperties": False,
}
JSON_SCHEMA_REQUEST = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
}
TOOL_CALL_REQUEST = {
    "tools": [{"type": "function", "function": {"name": "file", "parameters": SCHEMA}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}
REQUESTS = [
    JSON_SCHEMA_REQUEST | {"temperature": 0},
    TOOL_CALL_REQUEST | {"temperature": 1, "seed": 3},
]


class Answer:
    """Collects one streamed chat completion in the background."""

    def __init__(self, client, options):
        self.text = ""
        self.tokens = []
        self.logprobs = []
        self.task = asyncio.create_task(self._collect(client, options))

    async def _collect(self, client, options):
        stream = await client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": "Fill in the form."}],
            stream=True,
            logprobs=True,
            extra_body={"return_token_ids": True, "return_trace": True},
            **options,
        )
        async for chunk in stream:
            (self.last,) = chunk.choices
            if not self.tokens:
                self.prompt = chunk.prompt_token_ids
            self.tokens += self.last.token_ids
            self.logprobs += [entry.logprob for entry in self.last.logprobs.content]
            self.text += self.last.delta.content or ""
            self.text += "".join(c.function.arguments for c in self.last.delta.tool_calls or ())


def judge(folder, grammars, answer, sampling):
    """Each token is allowed, has transformers' logprob, and if greedy, is the best allowed."""
    constraint = grammars.start(sampling.grammar, sampling.stop_token_ids)
    rows = zoo.reference_logprobs(folder, answer.prompt + answer.tokens[:-1]).numpy()
    rows = rows[len(answer.prompt) - 1 :]
    for token, logprob, row in zip(answer.tokens, answer.logprobs, rows, strict=True):
        mask = np.frombuffer(constraint.allowed_mask(), np.uint8)
        allowed = np.unpackbits(mask, bitorder="little")
        assert allowed[token]
        assert logprob == pytest.approx(row[token], abs=2e-3)
        if not sampling.temperature:
            assert row[allowed == 1].max() - row[token] <= 2e-3
        constraint.accept(token)


@in_loop
async def test_constraints_hold_across_a_transfer_and_a_workers_death():
    folder = zoo.tiny("qwen3_5_text", tokenizer=True)
    settings = RouterSettings(http_port=0, grpc_port=0, disaggregate="always")
    router = RouterServer(ServedModel("tiny", folder, VOCAB_SIZE, 512), settings, SECRET)
    async with (
        node(folder, transport=True) as prefill,
        node(folder, transport=True) as doomed,
        node(folder, transport=True) as successor,
    ):
        port, _ = await router.start()
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
        client = openai.AsyncOpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="-",
            max_retries=0,
            http_client=http_client,
        )
        samplings = {}
        add = doomed.worker.add

        def record_sampling(request, *args, **kwargs):
            samplings[request.sampling.temperature] = request.sampling
            return add(request, *args, **kwargs)

        async def slow_down():
            """Slow the worker down, so that no answer ends before it fails."""
            while not doomed.worker.stop_reason:
                doomed.rank.device_queue.submit(time.sleep, 0.03)
                await asyncio.sleep(0.03)

        doomed.worker.add = record_sampling
        try:
            await router.attach([prefill.peer, Peer("decode", 0, doomed.peer.address)])
            undisturbed = [Answer(client, options) for options in REQUESTS]
            await asyncio.gather(*(answer.task for answer in undisturbed))

            slowing = asyncio.create_task(slow_down())
            moved = [Answer(client, options) for options in REQUESTS]
            await until(lambda: all(answer.text for answer in moved))
            await router.attach([Peer("decode", 1, successor.peer.address)])
            doomed.rank.device_queue.submit(lambda: 1 / 0)
            await asyncio.gather(slowing, *(answer.task for answer in moved))
        finally:
            await client.close()
            await router.stop()

    assert [answer.last.finish_reason for answer in moved] == ["stop", "tool_calls"]
    grammars = GrammarCompiler(folder, VOCAB_SIZE)
    for first, second, options in zip(undisturbed, moved, REQUESTS, strict=True):
        assert (first.last.trace["transport"], first.last.trace["moves"]) == ("nixl", 0)
        assert (second.last.trace["decode_worker"], second.last.trace["moves"]) == ("decode-1", 1)
        assert (first.tokens, first.text) == (second.tokens, second.text)
        jsonschema.validate(json.loads(second.text), SCHEMA)
        judge(folder, grammars, second, samplings[options["temperature"]])
