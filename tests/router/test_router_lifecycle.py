"""Starting, stopping, placing and reporting."""

import asyncio
import json
import socket

import grpc
import pytest

from kvspan.cache.keys import TokenChain
from kvspan.core.errors import ConfigError
from kvspan.core.messages import AllBlocksCleared, BlockStored, Token, Trace, Update
from kvspan.core.prompt import Prompt
from kvspan.core.settings import RouterSettings
from kvspan.router.server import RouterServer
from support.scripted import (
    EOS,
    SECRET,
    WAIT,
    assert_unavailable,
    deploy,
    healthy,
    ids,
    read,
    wait_until,
)

HI = {"prompt": "Hi"}


def test_from_start_to_stop(caplog):
    with deploy(attach=False) as served:
        assert not healthy(served)
        assert served.call("/v1/completions", HI | {"stream": True})[0] == 503
        assert_unavailable(served.client.generate("Hi"), "still starting")
        for role in ("prefill", "decode"):
            assert served.metric("kvspan_prefill_tokens_total", role=role) == 0
        served.attach()
        assert healthy(served)

        stalled = socket.create_connection(("127.0.0.1", served.http_port))
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        whole = served.send("/v1/completions", HI)
        streamed = served.send("/v1/completions", HI | {"stream": True})
        stream = served.client.generate("Hi")
        wait_until(lambda: len(served.decode.running) == 3)
        served.run(served.router.stop())
        status, text = read(whole)
        assert status == 503 and "shutting down" in text
        assert read(streamed)[1].startswith('data: {"error":{"message":"the server is shutting')
        assert_unavailable(stream, "shutting down")
        with stalled:
            assert stalled.recv(1) == b""
        assert not caplog.records
        for port in (served.http_port, served.grpc_port):
            socket.create_server(("127.0.0.1", port)).close()


def test_ports_in_use_and_a_wrong_secret_are_named():
    with deploy(attach=False) as served:
        for key in ("http_port", "grpc_port"):
            ports = {"http_port": 0, "grpc_port": 0, key: getattr(served, key)}
            second = RouterServer(served.model, RouterSettings(**ports), SECRET + "?")
            with pytest.raises(ConfigError, match=f"router.{key}: .*in use"):
                served.run(second.start())
        with pytest.raises(ConnectionError, match=r"decode-0 .* secret"):
            served.run(second.attach([served.decode.peer]))
        served.run(second.stop())


def test_status_and_metrics_are_current():
    with deploy(prefill=2, decode=1) as served:
        served.decode.script = ids("one")
        with served.client.generate("Hi") as stream:
            next(stream)
            worker = served.call("/status")[1]["workers"][-1]
            expected = {
                "role": "decode",
                "replica": 0,
                "state": "ready",
                "pids": [100],
                "running": 1,
                "pages_in_use": 3,
                "bytes_per_token": [256],
            }
            assert worker.items() >= expected.items()
            assert served.client.status().workers[-1].groups[0].pages_in_use == 3
            assert served.metric("kvspan_pages_in_use", role="decode", replica="0") == 3
        served.decode.aborted()
        served.decode.script = [*ids("one two"), EOS]
        served.call("/v1/completions", HI)
        served.call("/v1/completions", {})
        for outcome in ("completed", "aborted", "refused"):
            assert served.metric("kvspan_requests_total", outcome=outcome) == 1
        assert served.client.status().totals["completion_tokens"] == 4
        assert served.metric("kvspan_transfer_seconds_sum") == 0.25

        for worker in served.prefills:
            worker.counters.prefill_tokens = 10
        assert served.metric("kvspan_prefill_tokens_total", role="prefill") == 20
        served.prefills[0].refuses_reports = True
        for worker in served.prefills:
            worker.counters.prefill_tokens = 11
        assert served.metric("kvspan_prefill_tokens_total", role="prefill") == 21


def test_load_follows_requests_and_a_large_request_arrives_whole():
    with deploy(prefill=2, decode=1, policy="least_loaded") as served:
        with served.client.generate([5] * 100):
            busy = served.decode.submitted().prefill
            served.decode.script = [EOS]
            for _ in range(3):
                list(served.client.generate([5] * 60))
                assert served.decode.submitted().prefill != busy
        served.decode.aborted()
        body = HI | {"n": 128, "prompt": [[5] * 2000] * 5}  # more than one batch
        assert len(served.call("/v1/completions", body)[1]["choices"]) == 640
        assert [served.decode.submitted().prefill for _ in range(640)].count(busy) == 320


def test_finishing_lets_requests_end_and_takes_no_more():
    with deploy() as served:
        quick = served.client.generate("Hi")
        first = served.decode.submitted()
        slow = served.client.generate("Hi")
        served.decode.submitted()
        finishing = asyncio.run_coroutine_threadsafe(served.router.finish(WAIT), served.loop)
        wait_until(lambda: served.dispatcher.problem)
        assert not healthy(served)
        assert_unavailable(served.client.generate("Hi"), "shutting down")
        served.tell(served.decode, Update([Token(first.id, EOS, finish="stop")]))
        assert [reply.finish_reason for reply in quick] == ["stop"]
        assert not finishing.done()
        served.run(served.router.finish(0.01))
        assert_unavailable(slow, "shutting down")
        finishing.result(WAIT)
        assert not served.run(served.router.save())["decode-0"].problem


def test_a_full_queue_refuses_until_answers_begin():
    with deploy(max_queue=3) as served:
        with served.client.generate("Hi", n=4):  # an empty queue takes any request
            submits = [served.decode.submitted() for _ in range(4)]
            assert served.call("/v1/completions", HI | {"stream": True})[0] == 429
            served.tell(served.decode, Update([Token(s.id, 500) for s in submits[:2]]))
            wait_until(lambda: served.dispatcher.num_queued == 2)
            with pytest.raises(grpc.RpcError, match="queue is full") as caught:
                list(served.client.generate("Hi", n=2))
            assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            served.decode.script = [EOS]
            assert served.call("/v1/completions", HI)[0] == 200
        wait_until(lambda: served.dispatcher.num_queued == 0)
        assert served.metric("kvspan_requests_total", outcome="refused") == 2


def test_cache_events_steer_requests_and_a_gap_is_repaired():
    prompt = list(range(100, 420))

    def stored(salt):
        keys = TokenChain("", Prompt(prompt, salt)).keys
        return BlockStored(
            parent=keys[0], start=0, stop=len(prompt), keys=keys[1:], groups=(0,), tier="device"
        )

    with deploy(prefill=0, decode=3) as served:
        holder = served.decodes[1]
        seen = []
        served.dispatcher.registry.event_listeners.append(lambda peer, events: seen.append(events))
        served.dispatcher.registry.event_listeners.append(lambda *_: 1 / 0)  # must do no harm

        def cached(salt):
            async def preview():
                return served.dispatcher.preview([*prompt, 5], salt).cached_tokens

            return served.run(preview())

        served.tell(holder, Update(events=[stored("a")]))
        wait_until(lambda: cached("a") == len(prompt))
        assert cached("") == 0
        with served.client.generate([*prompt, 5], cache_salt="a"):
            assert holder.submitted().prompt.salt == "a"

        holder.cache = [stored("b")]
        served.tell(holder, Update(events=[stored("c")], num_earlier_events=1))
        wait_until(lambda: cached("b") == len(prompt))
        assert cached("a") == cached("c") == 0
        assert seen[-2:] == [[AllBlocksCleared()], [AllBlocksCleared(), stored("b")]]
        assert served.dispatcher.recoveries["cache_resync"] == 1

        served.kill(holder)
        wait_until(lambda: cached("b") == 0)
        assert seen[-1] == [AllBlocksCleared()]


def test_a_prompt_that_any_choice_computed_is_no_hit():
    with deploy(prefill=0) as served:
        stream = served.send("/v1/completions", {"prompt": [[5] * 40, [6] * 40], "n": 2})
        for cached in (16, 39, 32, 32):
            trace = Trace(0, 0, 0, cached_tokens=cached)
            last = Token(served.decode.submitted().id, EOS, finish="stop", trace=trace)
            served.tell(served.decode, Update([last]))
        usage = json.loads(read(stream)[1])["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 16 + 32
