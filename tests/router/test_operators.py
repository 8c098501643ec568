"""What an operator or a gateway sees of the router: names, CORS, the access log and traces."""

import contextlib
import http.client
import http.server
import json
import logging
import re
import socket
import threading

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from typer.testing import CliRunner

from kvspan.cli.main import app
from kvspan.proto import router_pb2, router_pb2_grpc
from support.scripted import EOS, MODEL, WAIT, deploy, wait_until

KEY = {"authorization": "Bearer the-key"}
ORIGIN = "https://chat.example"
COMPLETION = {"prompt": [5] * 40, "max_tokens": 8}
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT_ID = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def served():
    options = {"api_key": "the-key", "public_metrics": True, "allowed_origins": [ORIGIN]}
    with deploy(aliases=("alias",), **options) as served:
        served.decode.script = [7, 8, EOS]
        yield served


def call(served, path, body=None, headers=KEY, method=None):
    client = http.client.HTTPConnection("127.0.0.1", served.http_port, timeout=WAIT)
    with contextlib.closing(client):
        client.request(
            method or ("POST" if body else "GET"), path, body and json.dumps(body), headers
        )
        reply = client.getresponse()
        reply.text = reply.read().decode()
        return reply


def test_a_model_answers_to_each_of_its_names(served):
    listed = json.loads(call(served, "/v1/models").text)["data"]
    assert [card["id"] for card in listed] == [MODEL, "alias"]
    assert json.loads(call(served, "/v1/models/alias").text)["id"] == "alias"
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    bodies = {
        "/v1/completions": COMPLETION,
        "/v1/chat/completions": chat,
        "/tokenize": {"prompt": "Hi"},
    }
    for path, body in bodies.items():
        assert call(served, path, body | {"model": "alias"}).status == 200
        refusal = call(served, path, body | {"model": "other"})
        assert refusal.status == 404 and f"{MODEL}, alias" in refusal.text


def test_metrics_can_be_public_while_the_rest_needs_the_key(served):
    assert "vllm:num_requests_running" in call(served, "/metrics", headers={}).text
    assert call(served, "/status", headers={}).status == 401


def test_only_the_allowed_origins_may_call_from_a_browser(served):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    preflight = call(served, "/v1/completions", headers=asks | {"origin": ORIGIN}, method="OPTIONS")
    assert preflight.status == 200
    assert preflight.headers["access-control-allow-headers"] == "x-api-key"
    for key, status in ((KEY, 200), ({}, 401)):
        reply = call(
            served, "/v1/completions", COMPLETION | {"stream": True}, key | {"origin": ORIGIN}
        )
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (status, ORIGIN)
    other = call(served, "/v1/models", headers=KEY | {"origin": "https://other.example"})
    assert "access-control-allow-origin" not in other.headers


def test_the_access_log_has_ids_and_sizes_but_no_text_or_key(served, caplog):
    caplog.set_level(logging.INFO, "kvspan.router.http.access")
    assert call(served, "/health").headers["x-request-id"]
    reply = call(served, "/v1/completions?key=the-key", COMPLETION, KEY | {"x-request-id": "mine"})
    assert reply.headers.get_all("x-request-id") == ["mine"]
    refusal = call(served, "/a%0Ab", headers={"x-request-id": "forged outcome=completed"})
    wait_until(lambda: "401" in caplog.text and "mine" in caplog.text)
    lines = [re.sub(r" [\d.]+s ", " ", line) for line in caplog.messages]
    assert lines[-2:] == [
        f"127.0.0.1 POST /v1/completions 200 request_id=mine id={json.loads(reply.text)['id']} "
        "outcome=completed prompt_tokens=40 cached_tokens=0 completion_tokens=3",
        f"127.0.0.1 GET /a%0Ab 401 request_id={refusal.headers['x-request-id']}",
    ]
    assert not re.search("forged|the-key|/health", caplog.text)


def test_status_as_json_agrees_with_the_http_route(served):
    call(served, "/v1/completions", COMPLETION)
    arguments = ["status", "--json", f"--address={served.address}", "--api-key=the-key"]
    shown = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    status = json.loads(call(served, "/status").text)
    assert shown["healthy"] and shown["totals"] == status["totals"]
    assert shown["requests"][0]["usage"] == status["requests"][0]["usage"]
    for key in ("name", "nodes", "layout", "pids", "bytes_per_token", "counters"):
        assert shown["workers"][1][key] == status["workers"][1][key]
    assert (shown["workers"][1]["nodes"], shown["workers"][1]["layout"]["tp"]) == (["node-0"], 1)


@pytest.fixture
def collector():
    """An OTLP collector on loopback: its URL, and the list of the spans that it has received."""
    spans = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def attributes(span):
    return {pair.key: pair.value.string_value or pair.value.int_value for pair in span.attributes}


def test_a_request_is_traced_under_its_callers_span(collector, caplog):
    url, spans = collector
    caplog.set_level(logging.INFO, "kvspan.router.http.access")
    traceparent = f"00-{TRACE_ID}-{PARENT_ID}-01"
    with deploy(traces_endpoint=url, access_log=False) as served:
        served.decode.script = [7, 8, EOS]
        call(
            served, "/v1/completions", COMPLETION, {"traceparent": traceparent, "x-request-id": "a"}
        )
        not_sampled = {"traceparent": traceparent.removesuffix("01") + "00"}
        call(served, "/v1/completions", COMPLETION, not_sampled)
        with grpc.insecure_channel(served.address) as channel:
            generate = router_pb2_grpc.RouterStub(channel).Generate
            request = router_pb2.GenerateRequest(request_id="over-grpc", text="Hi")
            list(generate(request, metadata=[("traceparent", traceparent)]))
    assert "request_id=" not in caplog.text

    assert {span.trace_id.hex() for span in spans} == {TRACE_ID}
    root, over_grpc = [span for span in spans if span.parent_span_id.hex() == PARENT_ID]
    assert attributes(over_grpc)["gen_ai.response.id"] == "over-grpc"
    assert attributes(root).items() >= {
        ("kvspan.request_id", "a"),
        ("kvspan.outcome", "completed"),
        ("gen_ai.usage.input_tokens", 40),
        ("gen_ai.usage.output_tokens", 3),
    }
    stages = [span for span in spans if span.parent_span_id == root.span_id]
    assert [(span.name, attributes(span).get("kvspan.worker")) for span in stages] == [
        ("queue", None),
        ("prefill", "prefill-0"),
        ("transfer", None),
        ("decode", "decode-0"),
    ]
    times = [
        time for span in stages for time in (span.start_time_unix_nano, span.end_time_unix_nano)
    ]
    times = [root.start_time_unix_nano, *times, root.end_time_unix_nano]
    assert times == sorted(times)


def test_a_failed_request_is_traced_as_an_error(collector):
    url, spans = collector
    with deploy(traces_endpoint=url) as served:
        served.decode.script = []  # so it never answers
        with contextlib.closing(served.send("/v1/completions", COMPLETION)):
            wait_until(served.decode.submitted)
            served.run(served.router.finish(0))
    queue, root = spans
    assert (queue.name, root.status.message) == ("queue", "the server is shutting down")


def test_a_collector_that_is_down_costs_no_request(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.2")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with deploy(traces_endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}") as served:
            served.decode.script = [7, EOS]
            assert call(served, "/v1/completions", COMPLETION).status == 200
