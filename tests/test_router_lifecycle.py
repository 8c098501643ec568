"""Starting, stopping, placing, reporting, and losing workers."""

import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from scripted import EOS, SECRET, deploy, ids, read, wait_until

from kvspan.core.errors import ConfigError
from kvspan.core.settings import RouterSettings
from kvspan.router.server import RouterServer

HI = {"prompt": "Hi"}


def healthy(served):
    """By HTTP and by both gRPC names, which must agree."""
    with grpc.insecure_channel(served.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        replies = [
            check(health_pb2.HealthCheckRequest(service=s)) for s in ("", "kvspan.v1.Router")
        ]
    (answer,) = {reply.status == reply.SERVING for reply in replies}
    assert served.call("/health")[0] == (200 if answer else 503)
    return answer


def assert_unavailable(stream, cause):
    with pytest.raises(grpc.RpcError, match=cause) as caught:
        list(stream)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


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
        assert read(streamed)[1].startswith('data: {"error": {"message": "the server is shutting')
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
            expected = dict(
                role="decode", replica=0, state="ready", pids=[100], running=1, pages_in_use=3,
                bytes_per_token=[256],
            )  # fmt: skip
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


def test_load_follows_requests_and_a_large_job_arrives_whole():
    with deploy(prefill=2, decode=1) as served:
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
