"""Cache events as a gateway takes them: replayed, and merged into those of one pod."""

import contextlib
import random

import msgspec
import pytest
import zmq

from kvspan.cache.keys import UNIT, TokenChain
from kvspan.core.errors import ConfigError
from kvspan.core.messages import AllBlocksCleared, BlockRemoved, BlockStored, GroupReport, Peer
from kvspan.core.prompt import Prompt
from kvspan.core.settings import RouterSettings
from kvspan.router.monitoring import event_sockets
from kvspan.router.monitoring.kv_events import KVEventPublisher
from kvspan.router.monitoring.merged_cache import MergedCache
from support.scripted import WAIT

GROUPS = [GroupReport("full", layers=1, block_size=16, page_bytes=1, pages_in_use=0)]


def stored(tokens, start=0, groups=(0,), tier="device"):
    chain = TokenChain("", Prompt(tokens))
    stops = [*range(start + UNIT, len(tokens), UNIT), len(tokens)]
    keys = [chain.key(stop) for stop in stops]
    return BlockStored(chain.key(start), start, len(tokens), keys, groups, tier, tokens[start:])


@pytest.fixture
def gateway(tmp_path_factory):
    """A pod's publisher, and a function that asks for a replay as llm-d does."""
    folder = tmp_path_factory.mktemp("zmq")
    settings = RouterSettings(
        cache_events=f"ipc://{folder}/events",
        cache_events_replay=f"ipc://{folder}/replay",
        cache_events_pod="10.0.0.7:8000",
    )
    with (
        contextlib.closing(KVEventPublisher(settings, "chat")) as publisher,
        zmq.Context.instance().socket(zmq.DEALER) as dealer,
    ):
        dealer.setsockopt(zmq.RCVTIMEO, WAIT * 1000)
        dealer.connect(settings.cache_events_replay)
        dealer.send(b"not a request")

        def replay(start):
            dealer.send_multipart([b"", start.to_bytes(8, "big")])
            batches = {}
            while (frames := dealer.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
                _, topic, number, payload = frames
                _, events, rank = msgspec.msgpack.decode(payload)
                assert (topic, rank) == (b"kv@10.0.0.7:8000@chat", 0)
                batches[int.from_bytes(number, "big")] = events
            return batches

        def tell(replica, event):
            publisher.publish(Peer("decode", replica, ""), GROUPS, [event])

        yield tell, replay


def test_a_worker_that_goes_takes_only_its_own_blocks_from_the_pod(gateway):
    tell, replay = gateway
    assert replay(0) == {}
    tokens = list(range(48))
    tell(0, stored(tokens[:32]))
    tell(1, stored(tokens))
    tell(1, AllBlocksCleared())
    tell(0, AllBlocksCleared())
    (shared,), (added,), (removed,), (cleared,) = replay(0).values()
    assert (shared["token_ids"], added["token_ids"]) == (tokens[:32], tokens[32:])
    assert added["parent_block_hash"] == shared["block_hashes"][-1]
    assert (removed["type"], removed["block_hashes"]) == ("BlockRemoved", added["block_hashes"])
    assert cleared == {"type": "AllBlocksCleared"}
    assert list(replay(2)) == [2, 3]


def test_a_full_backlog_is_replayed_without_a_gap(gateway, monkeypatch):
    tell, replay = gateway
    count = event_sockets.MAX_BACKLOG + 5
    for _ in range(count):
        tell(0, AllBlocksCleared())
    assert list(replay(0)) == list(range(5, count))
    monkeypatch.setattr(event_sockets, "MAX_REPLAY_BYTES", 100)  # two of these batches
    tell(0, AllBlocksCleared())
    assert list(replay(0)) == [count - 1, count]


def test_the_merged_cache_is_always_the_union_of_the_workers():
    rng = random.Random(0)
    merged_cache = MergedCache()
    workers = {name: set() for name in "abc"}
    pod = set()

    def blocks(event):
        return {(event.tier, group, key) for group in event.groups for key in event.keys}

    def apply(cache, event):
        if isinstance(event, AllBlocksCleared):
            cache.clear()
        elif isinstance(event, BlockStored):
            cache |= blocks(event)
        else:
            cache -= blocks(event)

    for _ in range(2000):
        name = rng.choice("abc")
        tokens = [rng.randrange(2)] * rng.choice([16, 21, 48, 70])
        groups = rng.choice([(0,), (0, 1)])
        tier = rng.choice(["device", "host"])
        store = stored(tokens, rng.randrange(0, len(tokens), UNIT), groups, tier)
        remove = BlockRemoved(store.keys[::2], groups, tier)
        (event,) = rng.choices([store, remove, AllBlocksCleared()], [8, 8, 1])
        apply(workers[name], event)
        for result in merged_cache.apply(name, [event]):
            if isinstance(result, BlockStored):
                assert result == stored(tokens[: result.stop], result.start, result.groups, tier)
                assert not blocks(result) & pod  # llm-d counts each store of a block
            apply(pod, result)
        assert pod == set().union(*workers.values())


@pytest.mark.parametrize(
    ("replay", "cause"),
    [("tcp://*:5558", "allow_no_key"), ("ipc:///no/such/x", "cannot listen"), ("", "must differ")],
)
def test_a_bad_replay_endpoint_is_refused(tmp_path_factory, replay, cause):
    events = f"ipc://{tmp_path_factory.mktemp('zmq')}/events"
    settings = RouterSettings(cache_events=events, cache_events_replay=replay or events)
    with pytest.raises(ConfigError, match=f"router.cache_events_replay: .*{cause}"):
        KVEventPublisher(settings, "chat")
