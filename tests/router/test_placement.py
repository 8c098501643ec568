"""The index against real caches, and the choices that are made from it."""

import functools
import itertools
import random
from collections import Counter

import pytest

from kvspan.bench.micro import placement as benchmark
from kvspan.bench.replay.requests import SimulatedRequest
from kvspan.bench.replay.simulator import build_report, idle_report
from kvspan.bench.replay.timeline import Timeline
from kvspan.bench.replay.timing import ConstantSpeeds
from kvspan.bench.replay.worker import SimulatedWorker, SimulatedWorkerConfig
from kvspan.cache.eviction import EvictionQueue
from kvspan.cache.groups import build_groups
from kvspan.cache.keys import UNIT, TokenChain, describe_stored_prefix
from kvspan.cache.spec import KVCacheSpec, TensorSpec
from kvspan.core.defaults import BatchLimits
from kvspan.core.messages import (
    AllBlocksCleared,
    Peer,
    PrefixSource,
    RoutingHints,
    WorkerQueue,
    WorkerRates,
)
from kvspan.core.prompt import Image, Prompt
from kvspan.core.settings import RouterSettings
from kvspan.decode.policy import DecodePolicy
from kvspan.router.placement.loss_table import LossTable
from kvspan.router.placement.occupancy import CacheOccupancy
from kvspan.router.placement.policy import PlacementPolicy
from kvspan.router.placement.prefix_index import PrefixIndex
from kvspan.router.placement.rates import MeasuredRate
from kvspan.router.placement.rebalance import QueuedRoute
from kvspan.router.placement.reuse_predictor import ReusePredictor
from kvspan.router.placement.sharing import SharedPlacement

ROW = (TensorSpec("kv", 1, ("d",), (64,), "float32"),)
FULL = KVCacheSpec("full", ROW)
WINDOW = KVCacheSpec("sliding", ROW, "sliding", 40)
STATE = KVCacheSpec("state", (TensorSpec("s", 1, ("d",), (1024,), "float32"),), "recurrent")
MODELS = {"dense": [FULL], "window": [WINDOW], "hybrid": [FULL, WINDOW, STATE]}
P0, P1, P2 = (Peer("prefill", n, "") for n in range(3))
D0, D1, D2 = (Peer("decode", n, "") for n in range(3))


def text(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def chain(tokens, salt=""):
    return TokenChain("model", Prompt(tokens, salt))


def worker_config(model, cache_size=1 << 24, host_size=0, block_size=UNIT):
    return SimulatedWorkerConfig(
        groups=build_groups(tuple((spec,) for spec in MODELS[model]), block_size),
        unit=UNIT,
        cache_size=cache_size,
        host_size=host_size,
        timing=ConstantSpeeds(prompt_speed=1000, answer_speed=50),
        limits=BatchLimits(max_batch_tokens=512, max_running=1),
    )


def compute(worker, tokens, fork=0):
    hints = RoutingHints(fork=fork)
    worker.add(SimulatedRequest.create(0, chain(tokens), hints, DecodePolicy(), max_tokens=1))
    worker.timeline.run()


def hit_length(hits, slot):
    return sum(length for length, workers in hits if workers & (1 << slot))


class Cluster:
    """A placement policy that gets its events from real caches."""

    def __init__(self, *peers, model="dense", linked=True, host_size=0, **settings):
        self.placement = PlacementPolicy(RouterSettings(**settings))
        self.place = self.placement.place
        self.workers = {}
        config = worker_config(model, host_size=host_size)
        self.report = build_report(config, cache_tokens=1 << 16, linked=linked)
        for peer in peers:
            listener = functools.partial(self.placement.apply_events, peer)
            self.workers[peer] = SimulatedWorker(config, Timeline(), listener)
            self.placement.add(peer, self.report)
            self.placement.set_rates(peer, WorkerRates(1000, 1e9))

    def cache(self, peer, tokens, fork=0):
        compute(self.workers[peer], tokens, fork)

    def preview(self, tokens, salt=""):
        return self.placement.preview(chain(tokens, salt))

    def serve(self, tokens):
        route = self.place(chain(tokens))
        self.cache(route.prefill or route.decode, tokens, route.hints.fork)
        self.placement.mark_finished(route)
        return route


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("host_size", "block_size"), [(0, 16), (1 << 19, 32)])
def test_the_index_says_what_each_cache_would(model, host_size, block_size):
    rng = random.Random(1)
    index = PrefixIndex(UNIT)
    config = worker_config(model, 1 << 18, host_size, block_size)

    def apply_events(slot, events):
        for event in events:
            index.apply(slot, event)

    workers = []
    for slot in range(3):
        index.add(slot, build_report(config, cache_tokens=0, linked=True).groups)
        workers.append(SimulatedWorker(config, Timeline(), functools.partial(apply_events, slot)))

    texts = [text(50)]
    hit_kinds = Counter()
    for step in range(250):
        old = rng.choice(texts[-25:])
        tokens = old[: rng.choice([len(old), len(old), rng.randrange(len(old))])][:200]
        tokens += text(rng.choice([0, 1, 16, 45]) if tokens else 30, step)
        texts.append(tokens)
        prompt = chain(tokens)
        limit = len(tokens) - 1
        match = index.match(prompt, 0b111)
        for slot, worker in enumerate(workers):
            device = worker.cache.device
            node = device.find_resume_node(prompt, device.find_deepest(prompt, limit), limit)
            truth = worker.cache.match(prompt, limit)
            assert hit_length(match.resumable, slot) == truth.position
            assert hit_length(match.on_device, slot) == (node.stop if node else 0)
            hit_kinds[truth.position > 0, truth.position % UNIT > 0, truth.on_host] += 1
        compute(rng.choice(workers), tokens, match.num_shared)
        if step % 50 == 0:  # a resynchronisation changes nothing
            apply_events(0, workers[0].cache.resync_events())
        trees = [tree for worker in workers for tree in worker.cache.trees]
        nodes = [node for tree in trees for node in tree.nodes.values()]
        assert len(index) <= len(nodes) + sum(node.saved_state is not None for node in nodes)
    assert len(hit_kinds) == (5 if host_size else 3), hit_kinds

    for slot in range(3):
        index.remove(slot)
    assert not (len(index) or index._anchors or index._end_positions or index._units.masks["host"])


def test_a_hybrid_goes_where_it_can_resume_and_is_told_of_the_fork():
    cluster = Cluster(D0, D1, model="hybrid", linked=False)
    document = text(1000)
    cluster.cache(D0, document + text(100, 1))
    cluster.cache(D1, document[:600])
    route = cluster.serve(document + text(100, 2))
    assert (route.decode, route.cached_tokens, route.hints.fork) == (D1, 600, 992)
    route = cluster.preview(document + text(100, 3))
    assert (route.decode, route.cached_tokens, route.hints.fork) == (D1, 992, 0)
    assert route.reason.startswith("decode-1 has 992 of 1,100 tokens cached")
    assert cluster.preview(document, salt="other").cached_tokens == 0


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("length", [511, 512, 513])
def test_a_repeated_prompt_lacks_only_its_last_token(model, length):
    cluster = Cluster(D0, D1, model=model)
    first = cluster.serve(text(length))
    second = cluster.serve(text(length))
    assert (second.decode, second.cached_tokens) == (first.decode, length - 1)


def test_the_device_is_preferred_to_the_host():
    for on_device, on_host in ((D0, D1), (D1, D0)):
        cluster = Cluster(D0, D1, host_size=1 << 24)
        for peer in (D0, D1):
            cluster.cache(peer, text(1000))
        cluster.workers[on_host].cache.clear()
        cluster.cache(on_host, [7])
        assert cluster.preview(text(1200)).decode == on_device
        cluster.placement.remove(on_device)
        assert cluster.preview(text(1200)).cached_tokens == 1000


def test_always_pulls_the_previous_turn_however_slow_the_link():
    cluster = Cluster(P0, P1, P2, D0, D1, disaggregate="always")
    for peer in cluster.workers:
        cluster.placement.set_rates(peer, WorkerRates(1000, 1))
    cluster.cache(P1, text(200))
    cluster.cache(D1, text(237))
    route = cluster.preview(text(260))
    assert (route.prefill, route.decode, set(route.fallback_prefills)) == (P1, D1, {P0, P2})
    assert (route.hints.source, route.cached_tokens) == (PrefixSource(D1, 237), 237)
    assert "pulls 37 more from decode-1" in route.reason


@pytest.mark.parametrize(("bandwidth", "source"), [(1e9, PrefixSource(D0, 1000)), (1e4, None)])
def test_auto_pulls_only_if_that_is_quicker(bandwidth, source):
    cluster = Cluster(P0, D0, D1)
    cluster.placement.set_rates(P0, WorkerRates(1000, bandwidth))
    cluster.placement.set_rates(D1, WorkerRates(1, 1e12))
    cluster.cache(D0, text(1000))
    cluster.placement.retire(D0)
    route = cluster.preview(text(3000))
    assert (route.prefill, route.decode, route.hints.source) == (P0, D1, source)
    assert cluster.place(chain(text(3000)), avoid=[D0]).hints.source is None


def test_auto_prefills_on_decode_if_the_rest_is_short_or_prefill_is_behind():
    cluster = Cluster(P0, D0)
    cluster.cache(D0, text(2000))
    assert "would delay no answer" in cluster.preview(text(2100)).reason
    assert cluster.preview(text(3000)).prefill == P0
    answering = cluster.place(chain(text(5, 99)))
    assert cluster.preview(text(2100)).prefill == P0
    cluster.placement.mark_finished(answering)
    route = cluster.preview(text(2040))
    assert route.prefill is None and "the rest is short" in route.reason
    routes = [cluster.place(chain(text(1000, seed))) for seed in range(1, 10)]
    assert [route.prefill for route in routes].count(P0) == 6 and routes[0].prefill
    assert all(route.prefill or "bottleneck" in route.reason for route in routes)
    assert Cluster(P0, D0, disaggregate="never").preview(text(5000)).prefill is None


@pytest.mark.parametrize("linked", [False, True])
def test_a_hot_prefix_spreads_and_a_conversation_stays(linked):
    cluster = Cluster(D0, D1, D2, linked=linked)
    assert len({cluster.serve(text(300 * turn, 1000)).decode for turn in range(1, 12)}) == 1
    cluster = Cluster(D0, D1, D2, linked=linked)
    routes = [cluster.serve(text(1000) + text(50, seed)) for seed in range(1, 151)]
    shares = Counter(route.decode for route in routes)
    assert len(shares) == 3 and max(shares.values()) < 65, shares
    assert sum(route.cached_tokens == 0 for route in routes) == (1 if linked else 3)


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_choices_share_a_prefill_that_is_under_way_but_not_a_decode(model):
    cluster = Cluster(P0, P1, D0, D1, model=model, disaggregate="always")
    routes = [cluster.place(chain(text(1000))) for _ in range(4)]
    assert [route.cached_tokens for route in routes] == [0, 999, 999, 999]
    assert {route.prefill for route in routes} == {P0} and not routes[1].hints.source
    assert [route.decode for route in routes] == [D0, D1, D0, D1]
    branch = cluster.place(chain(text(700) + text(300, 1)))
    assert (branch.prefill, branch.cached_tokens) == (P0, 688) and "will have" in branch.reason
    for route in (*routes, branch):
        cluster.placement.mark_finished(route)  # aborted: nothing was stored
    assert cluster.preview(text(1000)).cached_tokens == 0


def test_least_loaded_counts_prompt_tokens_and_live_requests():
    cluster = Cluster(P0, P1, P2, D0, D1, D2, policy="least_loaded", disaggregate="always")
    lengths = enumerate((100, 30, 20, 20, 20))
    routes = [cluster.place(chain(text(length, seed))) for seed, length in lengths]
    assert [route.prefill for route in routes] == [P0, P1, P2, P2, P1]
    assert [route.decode for route in routes] == [D0, D1, D2, D0, D1]
    cluster.placement.mark_prefilled(routes[0])
    for route in (routes[1], routes[4], routes[4]):
        cluster.placement.mark_finished(route)
    route = cluster.preview(text(9, 9))
    assert (route.prefill, route.decode) == (P0, D1)


def test_round_robin_ignores_load_and_caches_but_still_pulls():
    cluster = Cluster(P0, P1, P2, D0, policy="round_robin", disaggregate="always")
    cluster.cache(P2, text(500))
    routes = [cluster.place(chain(text(500) + text(n, n))) for n in (900, 1, 2, 3)]
    assert [route.prefill for route in routes] == [P0, P1, P2, P0]
    assert [route.hints.source for route in routes[1:3]] == [PrefixSource(P2, 500), None]


def test_workers_come_and_go():
    cluster = Cluster(P0, D0, D1, disaggregate="always")
    placement = cluster.placement
    prompt = chain(text(500))
    cluster.cache(D0, text(500))
    preview = placement.preview(prompt)
    assert preview == placement.preview(prompt)
    old = cluster.place(prompt)
    assert old == preview
    assert old.decode == D0 and cluster.place(prompt, avoid=[D0, D0, D2]).decode == D1
    assert placement.preview(prompt, prompt_logprobs=True).prefill is None
    scored = cluster.place(prompt, prompt_logprobs=True)
    assert (scored.prefill, scored.cached_tokens, scored.hints.source) == (None, 0, None)

    placement.apply_events(D0, [AllBlocksCleared()])
    assert placement.num_index_entries == 0
    placement.retire(D0)
    placement.remove(D1)
    stand_in = cluster.place(prompt)
    assert (stand_in.decode, stand_in.prefill) == (P0, None)
    placement.remove(P0)
    assert not placement.can_place
    placement.restore(D0)
    assert cluster.place(prompt, avoid=[D0]).decode == D0

    cluster.cache(D1, text(500))  # a late event
    for peer in (D0, D1):
        placement.add(peer, cluster.report)
    placement.mark_finished(old)  # its load was dropped when the worker was added again
    assert placement.num_index_entries == 0
    assert not placement._load.num_running.any() and not placement._load.queued_tokens.any()


@pytest.mark.parametrize("returning", [300, 5000])
def test_retention_priority_is_learnt_from_whichever_class_returns(returning):
    predictor = ReusePredictor()
    rng = random.Random(0)
    sizes = (300, 5000)
    route_ids = itertools.count(1)

    def ask(seed, length):
        prompt = chain([seed] + [0] * (length - 1))
        prediction = predictor.predict(prompt, num_shared=0, num_workers=1)
        predictor.record(prompt, prediction, next(route_ids), slots=(0,), turnovers=0.01)
        return prediction.retention_priority

    assert [ask(10**6 + length, length) for length in sizes] == [0, 0]
    for step in range(100, 500):
        for length in sizes:
            ask(2 * step + (length == returning), length)
        ask(2 * (step - rng.randrange(10, 40)) + 1, returning)
        assert len(predictor) < 301 * 50
    priorities = {length: ask(10**7 + length, length) for length in sizes}
    assert priorities.pop(returning) > 0.3 and priorities.popitem()[1] < -0.3


def test_eviction_is_lru_until_a_priority_says_otherwise():
    device = EvictionQueue()
    host = EvictionQueue()
    for entries in ("ba", "dc", "ea"):
        device.use(entries, 0)
    assert "".join(device.most_valuable_first()) == "aecdb"
    device.use("gf", 1)
    device.use("ih", 0)
    device.use("ja", -1)  # a lower priority does not demote a
    assert "".join(device.most_valuable_first()) == "fghiaecdbj"
    host.use("z", 0)
    for entry in "fba":
        host.inherit(entry, device)
    assert "".join(host.most_valuable_first()) == "fzab"


def test_eviction_never_takes_a_parent_first():
    rng = random.Random(0)
    queue = EvictionQueue()
    held = set()
    for _ in range(3000):
        path = tuple(rng.choices(range(3), k=rng.randint(1, 6)))
        path_to_root = [path[:n] for n in range(len(path), 0, -1)]
        queue.use(path_to_root, rng.uniform(-1, 3))
        held.update(path_to_root)
        while len(queue) > 40:
            victim = queue.next_victim()
            queue.discard(victim)
            held.remove(victim)
            assert not any(entry[:-1] == victim for entry in held)
    assert set(queue.most_valuable_first()) == held and len(queue._heap) < 200


def test_the_benchmark_runs_and_its_index_stays_within_the_caches():
    indexes = [f for f in benchmark.measure("", workers=8, rounds=8) if f.what == "index"]
    assert len(indexes) == 3 and all(0.5 < f.value / f.baseline_value <= 1 for f in indexes)


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_a_conversation_that_outgrows_its_worker_moves_to_one_with_room(model):
    cluster = Cluster(D0, D1, model=model)
    cluster.placement.retire(D1)
    neighbour = text(30_000, 1)
    history = text(30_000, 2)
    cluster.serve(neighbour)
    cluster.serve(history)
    cluster.serve(neighbour + text(20, 4))
    cluster.placement.restore(D1)
    assert cluster.preview(history + text(100, 3)).decode == D0

    route = cluster.preview(history + text(8000, 3))
    assert route.decode == D1
    assert route.hints.source == PrefixSource(D0, len(history), moves=True)


def place_hinted(placement, tokens):
    """Return the turnovers that a client's hint adds to a prompt's retention priority."""
    usual = placement.preview(chain(tokens)).hints.retention_priority
    route = placement.place(chain(tokens), keep_cached=True)
    placement.mark_finished(route)
    return route.hints.retention_priority - usual


def test_the_turns_of_one_conversation_share_one_hint():
    cluster = Cluster(D0)
    history = text(20_000)
    for turn in range(10):
        history += text(100, turn)
        assert place_hinted(cluster.placement, history) == 3
    assert place_hinted(cluster.placement, text(50, 99)) == pytest.approx(3 - 6 * 21_000 / 2**16)


def test_hints_leave_the_other_clients_their_hits():
    """Half of the prompts are hinted and never return. The others return after 0.3 turnovers."""
    prompt_tokens = 4 * UNIT
    config = worker_config("dense")
    config = worker_config("dense", cache_size=400 * config.groups[0].page_bytes)
    placement = PlacementPolicy(RouterSettings())
    placement.add(D0, build_report(config, cache_tokens=400 * UNIT, linked=False))
    worker = SimulatedWorker(config, Timeline(), functools.partial(placement.apply_events, D0))

    def serve(seed, keep_cached):
        prompt = chain([seed] * prompt_tokens)
        route = placement.place(prompt, keep_cached=keep_cached)
        worker.add(SimulatedRequest.create(0, prompt, route.hints, DecodePolicy(), max_tokens=1))
        worker.timeline.run()
        placement.mark_finished(route)

    def is_cached(seed):
        return placement.preview(chain([seed] * prompt_tokens)).cached_tokens > 0

    for seed in range(0, 1000, 2):
        serve(seed, keep_cached=False)
        serve(seed + 1, keep_cached=True)
        assert seed < 30 or is_cached(seed - 30)
    assert is_cached(seed - 99) and not is_cached(seed - 100)


def test_a_prompt_that_is_hinted_only_at_times_counts_once():
    cluster = Cluster(D0)
    for _ in range(5):
        cluster.serve(text(8000))
        assert place_hinted(cluster.placement, text(8000)) == 3


def test_reads_from_the_store_use_up_the_time_of_a_hint():
    placement = Cluster(D0).placement
    place_hinted(placement, text(2**15))
    for seed in range(1, 22):
        prompt = chain(text(10_000, seed))
        placement.add_stored(describe_stored_prefix(prompt, 9984, [9984], 1, 0))
        route = placement.place(prompt)
        assert route.cached_tokens == 9984
        placement.mark_finished(route)
    assert place_hinted(placement, text(50, 99)) == 3


def test_a_prompt_that_was_moved_is_awaited_on_its_new_worker():
    cluster = Cluster(D0, D1)
    moved = cluster.placement.move(queue_on_first_worker(cluster, chain(text(5000))))
    route = cluster.preview(text(5100))
    assert (route.decode, route.cached_tokens) == (moved.decode, 4999)


def test_one_odd_speed_does_not_draw_a_prompt_from_its_cache():
    cluster = Cluster(D0, D1, D2, linked=False)
    cluster.cache(D0, text(2000))
    cluster.placement.retire(D2)
    cluster.placement.set_rates(D2, WorkerRates(1e9, 1e9))
    cluster.place(chain(text(3000, 5)), avoid=[D1])
    assert cluster.preview(text(2100)).decode == D0


def test_evicting_short_prompts_with_large_states_loses_only_their_tokens():
    occupancy = CacheOccupancy(capacity=100 * 3600, state_tokens=3100)
    for route_id in range(1, 101):
        occupancy.add(route_id, 500, 500, bytes([route_id]), 0, 0, is_next_turn=False)
        occupancy.end(route_id, now=0)
    table = LossTable()
    table.append_slot()
    table.set(0, occupancy.outline_loss(now=0))
    num_new = 20 * 3600 - 3100
    assert occupancy.expected_loss(num_new, 0, now=0, reuse_rate=1) == pytest.approx(20 * 500)
    assert table.estimate(num_new) == pytest.approx([20 * 500])


def test_routers_share_the_room_for_hints():
    report = Cluster().report
    first = SharedPlacement(RouterSettings())
    second = SharedPlacement(RouterSettings())
    first.listeners.append(lambda event: second.follow(0, [event]))
    for placement in (first, second):
        placement.add(D0, report)
    assert place_hinted(first, text(2**14)) == 3
    assert place_hinted(second, text(50, 1)) == 1.5


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_the_one_worker_with_room_is_found_among_many(model):
    peers = [Peer("decode", replica, "") for replica in range(40)]
    cluster = Cluster(*peers, model=model)
    placement = cluster.placement
    routes = [placement.place(chain(text(40_000, seed)), avoid=peers[39:]) for seed in range(39)]
    for route in routes:
        placement.mark_finished(route)
    # The last worker is the busiest, but its cache is nearly empty.
    for seed in range(100, 120):
        placement.place(chain(text(10, seed)), avoid=peers[:39])
    placement._load.recent.add_prompt(num_reused=10**6, num_computed=0, turnovers=0)
    assert cluster.preview(text(40_000, 999)).decode == peers[39]


@pytest.mark.parametrize("state_tokens", [0, 50])
def test_the_quick_estimate_of_a_loss_is_exact_for_the_first_victims(state_tokens):
    rng = random.Random(0)
    for _ in range(200):
        occupancy = CacheOccupancy(capacity=10_000, state_tokens=state_tokens)
        sizes = [rng.randrange(100, 1000) for _ in range(rng.randint(4, 8))]
        for route_id, size in enumerate(sizes, 1):
            key = bytes([route_id])
            occupancy.add(route_id, size, size, key, earlier_id=0, num_shared=0, is_next_turn=False)
            occupancy.end(route_id, now=route_id / 50)
        table = LossTable()
        table.append_slot()
        table.set(0, occupancy.outline_loss(now=0.2))
        table.advance(turnovers=0.1)

        room = occupancy._free_tokens - state_tokens
        num_new = rng.uniform(room - 100, room + sum(sizes))
        exact = occupancy.expected_loss(num_new, continued_id=0, now=0.3, reuse_rate=1)
        (estimate,) = table.estimate(num_new)
        if num_new < room + sum(sizes[:3]):
            assert estimate == pytest.approx(exact)
        else:
            assert 0 < estimate <= exact * (1 + 1e-9)


def test_a_worker_that_has_measured_nothing_gets_the_median_rate():
    rate = MeasuredRate(default=7)
    for _ in range(3):
        rate.append_slot()
    rate.set(0, 10)
    rate.set(1, 20)
    assert rate.by_slot.tolist() == [10, 20, 15]
    rate.set(0, float("nan"))
    assert (rate.by_slot.tolist(), rate.median) == ([20, 20, 20], 20)
    rate.set(1, None)
    assert rate.by_slot.tolist() == [7, 7, 7]


def test_prompts_that_share_nothing_spread_by_load_whatever_they_evict_and_the_speeds_say():
    cluster = Cluster(D0, D1)
    cluster.placement.set_rates(D1, WorkerRates(1100, 1e9))
    for seed in range(80):  # These fill both caches.
        cluster.placement.mark_finished(cluster.place(chain(text(2000, seed))))
    num_running = Counter()
    for seed in range(100, 120):
        route = cluster.place(chain(text(2000, seed)))
        cluster.placement.mark_prefilled(route)
        num_running[route.decode] += 1
    assert min(num_running[D0], num_running[D1]) >= 8


def test_a_prefix_stays_taken_until_every_turn_that_uses_it_has_ended():
    occupancy = CacheOccupancy(capacity=1000, state_tokens=10)
    occupancy.add(1, 600, 600, b"first", earlier_id=0, num_shared=0, is_next_turn=False)
    occupancy.add(2, 100, 700, b"second", earlier_id=1, num_shared=600, is_next_turn=True)
    occupancy.end(2, now=0)
    assert occupancy.expected_loss(500, continued_id=0, now=0, reuse_rate=0.5) == 3 * 700
    occupancy.end(1, now=0)
    assert occupancy.expected_loss(500, continued_id=0, now=0, reuse_rate=0.5) == 0.5 * 700


def test_a_prompt_that_loses_its_state_while_it_runs_leaves_its_room():
    occupancy = CacheOccupancy(capacity=1000, state_tokens=10)
    occupancy.add(1, 600, 600, b"key", earlier_id=0, num_shared=0, is_next_turn=False)
    occupancy.forget([b"key"], now=0)
    occupancy.end(1, now=0)
    assert occupancy.expected_loss(900, continued_id=0, now=0, reuse_rate=1) == 0


def test_an_entry_in_use_is_evicted_only_after_all_others():
    queue = EvictionQueue()
    for entry in "abc":
        queue.use([entry], retention_priority=0)
    order = []
    while entry := queue.next_victim(is_in_use=lambda each: each == "a"):
        order.append(entry)
        queue.discard(entry)
    assert order == ["b", "c", "a"]


def queue_on_first_worker(cluster, prompt):
    """Leave a prompt waiting on D0 behind other answers, while D1 has room."""
    placement = cluster.placement
    for seed in range(3):
        placement.place(chain(text(10, seed)), avoid=[D1])
    route = placement.place(prompt, avoid=[D1])
    placement.set_queue(D0, WorkerQueue(waiting=[1], free_req_slots=0, cache_usage=0))
    placement.set_queue(D1, WorkerQueue(waiting=[], free_req_slots=1, cache_usage=0))
    return QueuedRoute(route, prompt, D0, waited_seconds=10)


def test_a_prompt_with_an_image_gets_no_producer_when_it_moves():
    cluster = Cluster(D0, D1, disaggregate="always")
    producer = Peer("prefill", 0, "", is_producer=True)
    cluster.placement.add(producer, idle_report([], cache_tokens=0, transport="nixl"))
    image = Image.of(offset=0, rows=2, columns=2, pixels=b"")
    prompt = TokenChain("model", Prompt(text(500), images=(image,)))
    route = cluster.placement.move(queue_on_first_worker(cluster, prompt))
    assert (route.decode, route.prefill) == (D1, None)


def test_nothing_moves_from_a_worker_that_has_gone():
    cluster = Cluster(D0, D1)
    queued = queue_on_first_worker(cluster, chain(text(500)))
    cluster.placement.remove(D0)
    assert cluster.placement.move(queued) is None
    cluster.placement.add(D0, cluster.report)
    assert cluster.placement.move(queued) is None


@pytest.mark.parametrize("rate", [5e-324, 1e-306, 1e-6, 1e18, 1.7e308, -1.0, float("inf")])
def test_no_reported_rate_brings_in_a_worker_that_is_out_of_rotation(rate):
    cluster = Cluster(D0, D1, P0, P1, disaggregate="always")
    cluster.placement.retire(D0)
    for peer in cluster.workers:
        cluster.placement.set_rates(peer, WorkerRates(rate, rate, rate))
    route = cluster.place(chain(text(500)))
    assert route.decode == D1
    assert {route.prefill, *route.fallback_prefills} == {P0, P1}


def expected_loss(placement, num_new_tokens):
    """Return what the first worker would lose to some new tokens, at a reuse rate of 1."""
    load = placement._load
    return load.occupancy[0].expected_loss(num_new_tokens, 0, load.recent.now, reuse_rate=1)


@pytest.mark.parametrize("model", MODELS)
def test_the_choices_of_one_prompt_leave_one_copy_of_it(model):
    cluster = Cluster(D0, P0, model=model, disaggregate="always")
    routes = [cluster.place(chain(text(5000))) for _ in range(8)]
    for route in routes:
        cluster.placement.mark_finished(route)
    assert expected_loss(cluster.placement, 55_000) == 0
    assert expected_loss(cluster.placement, 62_000) > 0


def test_aborted_prompts_do_not_hide_what_a_hybrid_would_evict():
    def loss_after(num_aborted):
        config = worker_config("hybrid", cache_size=1 << 20)
        placement = PlacementPolicy(RouterSettings())
        placement.add(D0, build_report(config, cache_tokens=3500, linked=False))
        worker = SimulatedWorker(config, Timeline(), functools.partial(placement.apply_events, D0))
        for seed in range(num_aborted):
            placement.mark_finished(placement.place(chain(text(100, 1000 + seed))))
        for seed in range(30):
            route = placement.place(chain(text(500, seed)))
            compute(worker, text(500, seed))
            placement.mark_finished(route)
        return expected_loss(placement, 3000)

    assert loss_after(num_aborted=0) > 100
    assert loss_after(num_aborted=9) == pytest.approx(loss_after(num_aborted=0))


def test_the_loss_on_an_overloaded_worker_takes_no_walk_through_its_queue():
    occupancy = CacheOccupancy(capacity=1000, state_tokens=0)
    for route_id in range(1, 1001):
        key = route_id.to_bytes(2)
        occupancy.add(route_id, 100, 100, key, earlier_id=0, num_shared=0, is_next_turn=False)
    occupancy._running[500] = None  # A walk would fail here.
    loss = occupancy.expected_loss(50, continued_id=0, now=0, reuse_rate=1)
    assert loss == 3 * (100_050 - 950)


@pytest.mark.parametrize("length", [10, 1000])
def test_a_prompt_that_is_sent_again_and_again_takes_one_hint(length):
    cluster = Cluster(D0)
    cluster.serve(text(length))
    for _ in range(100):
        place_hinted(cluster.placement, text(length))
    assert place_hinted(cluster.placement, text(50, 1)) >= 3 - 6 * length / 2**16
