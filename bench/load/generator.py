"""Sends streamed completions to any OpenAI endpoint, and records when each piece arrives."""

from __future__ import annotations

import asyncio
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import aiohttp

from ...core.errors import ConfigError
from ..replay.trace import BlockChain, WorkloadTrace

# With a space before it, each word is one token in the usual vocabularies.
_WORDS = """
red blue green black white cold warm fast slow open close read write walk run stand sit river
stone tree field road town ship train light sound fire snow rain wind star moon sun sea land bread
milk salt gold iron wood glass paper table chair window garden market letter song
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class LoadRequest:
    """One request to send."""

    prompt: Callable[[], str]  # built only when due, as a trace's prompts would fill the memory
    output_tokens: int
    due: float | None = None  # seconds from the start. None: as soon as a client is free


@dataclass
class LoadResult:
    """What happened to one request. Times are in seconds from the start of the run."""

    sent: float  # when it was due, even if the concurrency limit delayed it
    arrivals: list[float] = field(default_factory=list)  # when each piece with tokens arrived
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


@dataclass(frozen=True)
class OpenAIEndpoint:
    """The server to put under load."""

    url: str
    model: str | None = None  # by default, the first that the server lists
    api_key: str | None = None
    timeout: float = 600


def random_words(seed: object, count: int) -> str:
    return "".join(f" {word}" for word in random.Random(repr(seed)).choices(_WORDS, k=count))


def synthetic_requests(
    num_requests: int, prompt_tokens: int, output_tokens: int, rate: float | None, seed: int
) -> list[LoadRequest]:
    """Return requests with unrelated prompts. With a rate, they arrive as a Poisson process."""
    rng = random.Random(seed)
    requests = []
    due = 0.0
    for index in range(num_requests):
        prompt = partial(random_words, (seed, index), prompt_tokens)
        requests.append(LoadRequest(prompt, output_tokens, due if rate else None))
        if rate:
            due += rng.expovariate(rate)
    return requests


def requests_from_trace(
    trace: WorkloadTrace, max_requests: int | None, speed: float, seed: int
) -> list[LoadRequest]:
    """Return a trace's requests, with prompts that share text where the trace's share blocks."""

    def build_prompt(chain: BlockChain) -> str:
        blocks = []
        for start in range(0, len(chain), trace.unit):
            stop = min(start + trace.unit, len(chain))
            blocks.append(random_words((seed, chain.key(stop)), stop - start))
        return "".join(blocks)

    return [
        LoadRequest(partial(build_prompt, chain), max(1, output_tokens), due=arrival / speed)
        for arrival, chain, output_tokens in trace.requests[:max_requests]
    ]


async def run_load(
    endpoint: OpenAIEndpoint,
    requests: list[LoadRequest],
    max_concurrency: int | None,
    on_finish: Callable[[], None],
) -> list[LoadResult]:
    """Send every request when it is due. `on_finish` is called once for each."""
    base_url = endpoint.url.rstrip("/").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(endpoint.timeout),
        headers={"authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else None,
        read_bufsize=1 << 20,
    ) as session:
        model = endpoint.model or await _fetch_first_model(session, base_url)
        semaphore = asyncio.Semaphore(max_concurrency or len(requests))
        start_time = time.perf_counter()

        def clock() -> float:
            return time.perf_counter() - start_time

        async def send(request: LoadRequest) -> LoadResult:
            await asyncio.sleep((request.due or 0) - clock())
            async with semaphore:
                body = _build_body(model, request)
                result = LoadResult(clock() if request.due is None else request.due)
                try:
                    await _read_stream(
                        session.post(f"{base_url}/completions", json=body), result, clock
                    )
                except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                    result.error = str(error) or type(error).__name__
            on_finish()
            return result

        return await asyncio.gather(*map(send, requests))


def _build_body(model: str, request: LoadRequest) -> dict[str, Any]:
    return {
        "model": model,
        "prompt": request.prompt(),
        "max_tokens": request.output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def _fetch_first_model(session: aiohttp.ClientSession, base_url: str) -> str:
    try:
        async with session.get(f"{base_url}/models", raise_for_status=True) as reply:
            return (await reply.json())["data"][0]["id"]
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
        raise ConfigError(f"{base_url}/models names no model: {error!s:.200}") from None


async def _read_stream(call: Any, result: LoadResult, clock: Callable[[], float]) -> None:
    finished = False
    async with call as reply:
        if reply.status != 200:
            raise ValueError(f"HTTP {reply.status}: {await reply.text():.200}")
        async for line in reply.content:
            event = _parse_event(line)
            for choice in event.get("choices") or ():
                if choice.get("finish_reason"):
                    finished = True
                # A last piece with no text carries no token, unless it is the only piece.
                if choice.get("text") or not (finished and result.arrivals):
                    result.arrivals.append(clock())
            usage = event.get("usage")
            if usage:
                result.prompt_tokens = usage.get("prompt_tokens") or 0
                result.output_tokens = usage.get("completion_tokens") or 0
                details = usage.get("prompt_tokens_details") or {}
                result.cached_tokens = details.get("cached_tokens") or 0
    if not finished:
        raise ValueError("the stream ended before its answer did")
    result.output_tokens = result.output_tokens or len(result.arrivals)


def _parse_event(line: bytes) -> dict[str, Any]:
    """Return the JSON in a server-sent event's line, or an empty dict if it has none."""
    data = line.removeprefix(b"data:").strip()
    if not line.startswith(b"data:") or data == b"[DONE]":
        return {}
    event = json.loads(data)
    if not isinstance(event, dict) or event.get("error"):
        raise ValueError(f"the stream sent {data[:200].decode(errors='replace')}")
    return event
