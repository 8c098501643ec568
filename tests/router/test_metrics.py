"""What dashboards and gateways read: /metrics, /status and the cache events."""

import contextlib
import functools
import time
from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from kvspan.cache.keys import TokenChain
from kvspan.core.errors import ConfigError
from kvspan.core.messages import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    Counters,
    GroupReport,
    Peer,
    Update,
)
from kvspan.core.prompt import Prompt
from kvspan.core.settings import RouterSettings
from kvspan.router.dispatch.activity import HISTORY_SECONDS, RECENT_REQUESTS, Activity
from kvspan.router.monitoring.kv_events import KVEventPublisher
from kvspan.router.monitoring.overview import Overview
from support.scripted import EOS, MODEL, WAIT, ScriptedWorker, deploy, read, wait_until


def scrape(served):
    families = text_string_to_metric_families(read(served.send("/metrics"))[1])
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, tuple(sorted(s.labels.items()))): s.value for s in samples}


def vllm(served, name, **labels):
    return served.metric(f"vllm:{name}", model_name=MODEL, engine="0", **labels)


def test_totals_are_there_from_the_start_and_current_when_a_reply_ends():
    with deploy(attach=False) as served:
        before = scrape(served)
        served.attach()
        served.decode.script = [7, 8, EOS]
        served.decode.cached_tokens = 16
        served.decode.counters = Counters(draft_tokens=9, accepted_tokens=4, host_hit_tokens=16)
        list(served.client.generate([5] * 40))
        list(served.client.generate([5] * 20, max_tokens=2))
        after = scrape(served)
        totals = [key for key in after if key[0].endswith(("_total", "_count", "_bucket"))]
        assert {before[key] for key in totals} == {0}
        for name, value in {
            "prompt_tokens_total": 60,
            "prefix_cache_queries_total": 60,
            "prefix_cache_hits_total": 32,
            "generation_tokens_total": 5,
            "spec_decode_num_draft_tokens_total": 9,
            "spec_decode_num_accepted_tokens_total": 4,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 3,
            "e2e_request_latency_seconds_count": 2,
            "request_queue_time_seconds_sum": 0.5,
            "request_prefill_time_seconds_sum": 1,
            "request_prompt_tokens_sum": 60,
            "num_requests_running": 0,
        }.items():
            assert vllm(served, name) == value, name
        for reason, count in {"stop": 1, "length": 1, "abort": 0}.items():
            assert vllm(served, "request_success_total", finished_reason=reason) == count
        assert served.metric("kvspan_host_hit_tokens_total", role="decode") == 16
        labels = {"role": "decode", "replica": "0", "tier": "store"}
        assert served.metric("kvspan_tier_used_bytes", **labels) == 1024


def test_gauges_and_tokens_move_while_answers_run():
    with deploy() as served:
        served.decode.script = lambda submit: [7, 8] if submit.sampling.choice == 0 else []
        with served.client.generate([5], n=3):
            wait_until(lambda: vllm(served, "generation_tokens_total") == 2)
            wait_until(lambda: vllm(served, "kv_cache_usage_perc") == 3 / 8)
            assert vllm(served, "num_requests_running") == 1
            assert vllm(served, "num_requests_waiting") == 2
        wait_until(lambda: vllm(served, "request_success_total", finished_reason="abort") == 3)
        assert vllm(served, "num_requests_waiting") == 0
        assert vllm(served, "e2e_request_latency_seconds_count") == 0


def test_no_total_steps_back_or_counts_twice_when_workers_change():
    with deploy(decode=2) as served:

        def moved():
            return served.metric("kvspan_transfer_bytes_total", role="decode")

        first, second = served.decodes
        first.counters.transfer_bytes = 100
        assert moved() == 100

        served.loop.call_soon_threadsafe(first.updates.put_nowait, None)  # only its stream breaks
        wait_until(lambda: served.metric("kvspan_recoveries_total", kind="worker_reconnected"))
        assert moved() == 100

        served.kill(first)
        restarted = ScriptedWorker("decode", 0)
        served.workers.append(restarted)
        served.run(restarted.start())
        served.run(served.router.attach([restarted.peer]))
        assert moved() == 100
        restarted.counters.transfer_bytes = 20
        assert moved() == 120

        second.counters.transfer_bytes = 3  # which no scrape sees before it goes
        served.run(served.router.detach("decode-1"))
        assert moved() == 123


def test_status_lists_the_latest_requests_and_none_of_their_text():
    with deploy() as served:
        served.decode.script = [7, EOS]
        for number in range(RECENT_REQUESTS + 2):
            list(served.client.generate("private", request_id=str(number), cache_salt="private"))
        status = served.call("/status")[1]
        assert [int(r["id"]) for r in status["requests"]] == [*range(RECENT_REQUESTS + 1, 1, -1)]
        assert "private" not in str(status)
        assert {"transport", "fabric"} <= status["workers"][0].keys()
        latest = served.client.status().requests[0]
        assert (latest.state, latest.usage.completion_tokens) == ("completed", 2)
        assert latest.trace.prefill_worker == "prefill-0"


def test_history_is_by_whole_seconds(monkeypatch):
    activity = Activity()
    for now in (100.5, 990.2, 990.9, 999.0, 1000.1):
        activity.count("completion_tokens", 10, now)
    monkeypatch.setattr(time, "monotonic", lambda: 1000.5)
    last_ten = [20, *[0] * 8, 10]
    assert activity.history()["completion_tokens"] == [0] * (HISTORY_SECONDS - 10) + last_ten
    router = SimpleNamespace(history=activity.history())
    assert Overview([router, router], Counter()).rates()["completion_tokens"] == 2 * 3
    assert activity.totals["completion_tokens"] == 50


@contextlib.contextmanager
def subscriber(endpoint, publish_cleared):
    """Yields a function that returns the next batch that is not only AllBlocksCleared."""
    with zmq.Context.instance().socket(zmq.SUB) as socket:
        socket.setsockopt(zmq.RCVTIMEO, WAIT * 1000)
        socket.subscribe(b"")
        socket.connect(endpoint)
        wait_until(lambda: publish_cleared() or socket.poll(20))  # until it has joined

        def receive(cleared=False):
            while True:
                topic, number, payload = socket.recv_multipart()
                _, events, rank = msgspec.msgpack.decode(payload)
                if cleared or events != [{"type": "AllBlocksCleared"}]:
                    return topic.decode(), int.from_bytes(number, "big"), rank, events

        yield receive


TOKENS = list(range(100, 137))
CHAIN = TokenChain("", Prompt(TOKENS))
KEYS = [*CHAIN.keys[1:], CHAIN.key(37)]
HASHES = [int.from_bytes(key, "big") % 2**64 for key in KEYS]


def test_a_workers_events_reach_a_subscriber(tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('zmq')}/events"
    with deploy(cache_events=endpoint) as served:

        def tell(*events):
            served.tell(served.decode, Update(events=list(events)))

        with subscriber(endpoint, lambda: tell(AllBlocksCleared())) as receive:
            stored = BlockStored(
                parent=CHAIN.keys[0],
                start=0,
                stop=37,
                keys=KEYS,
                groups=(0,),
                tier="device",
                tokens=TOKENS,
            )
            tell(stored)
            topic, number, rank, (whole, rest) = receive()
            assert topic == f"kv@decode-0@{MODEL}"
            assert whole == {
                "type": "BlockStored",
                "block_hashes": HASHES[:2],
                "parent_block_hash": None,
                "token_ids": TOKENS[:32],
                "block_size": 16,
                "lora_id": None,
                "lora_name": None,
                "medium": "GPU",
                "group_idx": 0,
                "kv_cache_spec_kind": "full_attention",
                "kv_cache_spec_sliding_window": None,
            }
            assert rest == whole | {
                "block_hashes": HASHES[2:],
                "parent_block_hash": HASHES[1],
                "token_ids": TOKENS[32:],
                "block_size": 5,
            }
            tell(BlockRemoved(KEYS[2:], (0,), "device"))
            removed = {"block_hashes": HASHES[2:], "medium": "GPU", "group_idx": 0}
            assert receive() == (topic, number + 1, rank, [{"type": "BlockRemoved", **removed}])
            served.kill(served.decode)
            assert receive(cleared=True) == (
                topic,
                number + 2,
                rank,
                [{"type": "AllBlocksCleared"}],
            )


def test_each_group_of_a_saved_state_is_named(tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('zmq')}/events"
    group = functools.partial(GroupReport, layers=1, block_size=16, page_bytes=1, pages_in_use=0)
    groups = [
        group("latent"),
        group("sliding", reach="sliding", extent=128),
        group("gated-delta", reach="recurrent"),
    ]
    settings = RouterSettings(cache_events=endpoint)
    with contextlib.closing(KVEventPublisher(settings, MODEL)) as publisher:

        def tell(*events):
            publisher.publish(Peer("decode", 0, ""), groups, events)

        with subscriber(endpoint, lambda: tell(AllBlocksCleared())) as receive:
            stored = functools.partial(
                BlockStored, parent=KEYS[1], start=32, stop=37, keys=KEYS[2:], tier="host"
            )
            tell(stored(groups=(0,)), stored(groups=(1, 2)))
            fields = "medium", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"
            assert [tuple(map(event.get, fields)) for event in receive()[-1]] == [
                ("CPU", 0, "mla_attention", None),
                ("CPU", 1, "sliding_window", 128),
                ("CPU", 2, "mamba", None),
            ]


@pytest.mark.parametrize(
    ("endpoint", "cause"),
    [("tcp://*:5557", "allow_no_key"), ("5557", "expected"), ("ipc:///no/such/x", "cannot listen")],
)
def test_bad_endpoints(endpoint, cause):
    with pytest.raises(ConfigError, match=f"router.cache_events: .*{cause}"):
        KVEventPublisher(RouterSettings(cache_events=endpoint), MODEL)
