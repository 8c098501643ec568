"""The router's picture of the store, and the routes that it prices with it."""

import pytest

from kvspan.bench.replay.simulator import idle_report
from kvspan.cache.keys import TokenChain, describe_stored_prefix
from kvspan.core.messages import GroupReport, Peer, WorkerRates
from kvspan.core.prompt import Prompt
from kvspan.core.settings import RouterSettings
from kvspan.router.placement.policy import PlacementPolicy
from kvspan.router.placement.store_index import StoreIndex


def chain(length, first=0, salt=""):
    return TokenChain("model", Prompt(list(range(first, first + length)), salt))


def stored(length, ends, first=0, used_at=1, evicted_until=0):
    return describe_stored_prefix(chain(length, first), length, ends, used_at, evicted_until)


def test_a_hybrid_resumes_only_at_a_stored_state():
    index = StoreIndex()
    index.add(stored(3000, ends=[700, 2999]))
    assert index.match(chain(3000), needs_state=True) == 2999
    assert index.match(chain(2999), needs_state=True) == 700
    assert index.match(chain(2999), needs_state=False) == 2560
    assert index.match(chain(3000, salt="other"), needs_state=False) == 0


def test_the_index_is_bounded_and_forgets_what_the_store_has_evicted():
    index = StoreIndex(max_marks=10)
    for number in range(1, 20):
        index.add(stored(1600, ends=[1600], first=number, used_at=number))
    assert len(index) == 10
    assert [index.match(chain(2000, first), True) for first in (1, 18, 19)] == [0, 1600, 1600]
    index.add(stored(16, ends=[16], used_at=20, evicted_until=18))
    assert [index.match(chain(2000, first), True) for first in (18, 19)] == [0, 1600]


@pytest.mark.parametrize(("speed", "num_cached"), [(1e9, 4000), (1e5, 0)])
def test_a_read_is_priced_at_the_measured_speed(speed, num_cached):
    placement = PlacementPolicy(RouterSettings())
    groups = [GroupReport("full", 1, 16, 16_000, 0, span_bytes_per_token=1000)]
    for role in ("prefill", "decode"):
        placement.add(Peer(role, 0, ""), idle_report(groups, 1 << 16, "nixl"))
        placement.set_rates(Peer(role, 0, ""), WorkerRates(1000, 1e9, speed))
    placement.add_stored(stored(4000, ends=[4000]))
    route = placement.preview(chain(4010))
    assert (route.cached_tokens, route.hints.source) == (num_cached, None)
    # With the rest so short, the decode worker reads the store itself.
    assert (route.prefill is None) == ("from the store" in route.reason) == bool(num_cached)
    assert placement.preview(chain(4010), prompt_logprobs=True).cached_tokens == 0
