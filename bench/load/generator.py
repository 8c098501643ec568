"""Send streamed completions to any OpenAI endpoint, and note when each piece comes back."""

from __future__ import annotations

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from ...core.errors import ConfigError
from ..replay.trace import WorkloadTrace

# With a space before it, each is one token in the usual vocabularies.
_WORDS = """
red blue green black white cold warm fast slow open close read write walk run stand sit river
stone tree field road town ship train light sound fire snow rain wind star moon sun sea land bread
milk salt gold iron wood glass paper table chair window garden market letter song
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class LoadRequest:
    prompt: Callable[[], str]  # made when it is due, since a trace's would fill the memory
    output_tokens: int
    due: float | None = None  # seconds from the start. None: as soon as a client is free


@dataclass
class LoadResult:
    sent: float  # seconds from the start; when it was due, if a limit on clients held it back
    arrivals: list[float] = field(default_factory=list)  # of the pieces that carried tokens
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


@dataclass(frozen=True)
class OpenAIEndpoint:
    url: str
    model: str | None = None  # by default, the first that it lists
    api_key: str | None = None
    timeout: float = 600


def random_words(seed: object, count: int) -> str:
    return "".join(f" {word}" for word in random.Random(repr(seed)).choices(_WORDS, k=count))


def synthetic_requests(
    num_requests: int, prompt_tokens: int, output_tokens: int, rate: float | None, seed: int
) -> list[LoadRequest]:
    """Unrelated prompts. With a rate, they arrive as a Poisson process."""
    rng = random.Random(seed)
    gaps = (rng.expovariate(rate) for _ in itertools.count()) if rate else None
    times = itertools.accumulate(gaps, initial=0.0) if gaps else itertools.repeat(None)
    return [
        LoadRequest(
            lambda number=number: random_words((seed, number), prompt_tokens), output_tokens, due
        )
        for number, due in zip(range(num_requests), times, strict=False)
    ]


def requests_from_trace(
    trace: WorkloadTrace, max_requests: int | None, speed: float, seed: int
) -> list[LoadRequest]:
    """Prompts share text exactly where the trace's share blocks."""

    def text(chain: Any) -> str:
        stops = [*range(trace.unit, len(chain), trace.unit), len(chain)]
        sizes = (stop - start for start, stop in itertools.pairwise([0, *stops]))
        blocks = zip(stops, sizes, strict=True)
        return "".join(random_words((seed, chain.key(stop)), size) for stop, size in blocks)

    return [
        LoadRequest(lambda chain=chain: text(chain), max(1, output), arrival / speed)
        for arrival, chain, output in trace.requests[:max_requests]
    ]


async def run_load(
    endpoint: OpenAIEndpoint,
    requests: list[LoadRequest],
    max_concurrency: int | None,
    on_finish: Callable[[], None],
) -> list[LoadResult]:
    base = endpoint.url.rstrip("/").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(endpoint.timeout),
        headers={"authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else None,
        read_bufsize=1 << 20,
    ) as session:
        model = endpoint.model or await _first_model(session, base)
        free, began = asyncio.Semaphore(max_concurrency or len(requests)), time.perf_counter()

        def clock() -> float:
            return time.perf_counter() - began

        async def fire(shot: LoadRequest) -> LoadResult:
            await asyncio.sleep((shot.due or 0) - clock())
            async with free:
                body = _body(model, shot)
                outcome = LoadResult(clock() if shot.due is None else shot.due)
                try:
                    await _stream(session.post(f"{base}/completions", json=body), outcome, clock)
                except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                    outcome.error = str(error) or type(error).__name__
            on_finish()
            return outcome

        return await asyncio.gather(*map(fire, requests))


def _body(model: str, shot: LoadRequest) -> dict[str, Any]:
    return {
        "model": model,
        "prompt": shot.prompt(),
        "max_tokens": shot.output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    try:
        async with session.get(f"{base}/models", raise_for_status=True) as reply:
            return (await reply.json())["data"][0]["id"]
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
        raise ConfigError(f"{base}/models names no model: {error!s:.200}") from None


async def _stream(call: Any, outcome: LoadResult, clock: Callable[[], float]) -> None:
    finished = False
    async with call as reply:
        if reply.status != 200:
            raise ValueError(f"HTTP {reply.status}: {await reply.text():.200}")
        async for line in reply.content:
            for event in _events(line):
                for choice in event.get("choices") or ():
                    finished |= bool(choice.get("finish_reason"))
                    # A last piece with no text carries no token, unless it is the only one.
                    if choice.get("text") or not (finished and outcome.arrivals):
                        outcome.arrivals.append(clock())
                if usage := event.get("usage"):
                    outcome.prompt_tokens = usage.get("prompt_tokens") or 0
                    outcome.output_tokens = usage.get("completion_tokens") or 0
                    details = usage.get("prompt_tokens_details") or {}
                    outcome.cached_tokens = details.get("cached_tokens") or 0
    if not finished:
        raise ValueError("the stream ended before its answer did")
    outcome.output_tokens = outcome.output_tokens or len(outcome.arrivals)


def _events(line: bytes) -> Iterator[dict[str, Any]]:
    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
        event = json.loads(data)
        if not isinstance(event, dict) or event.get("error"):
            raise ValueError(f"the stream sent {data[:200].decode(errors='replace')}")
        yield event
