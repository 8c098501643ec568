"""Which node and GPU each rank gets."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvspan.cluster.actors import with_local_models
from kvspan.cluster.runtime.placement import (
    ClusterNode,
    explain_shortage,
    fit_ranks,
    matches_labels,
    place_on_cpus,
    place_on_gpus,
)
from kvspan.core.aio import Backoff
from kvspan.core.errors import ConfigError
from kvspan.core.settings import RoleSettings, parse_settings
from kvspan.engine.config import build_worker_configs
from kvspan.models.loading.source import open_model
from support import zoo


def node(name, gpus=0, cpus=0, **labels):
    return ClusterNode(name, name, name, labels, cpus, gpus, gpus)


def names(nodes):
    return nodes and "".join(node.name for node in nodes)


def on(tenants, share=False, **layout):
    """`tenants` has a digit for each GPU."""
    nodes = {node(name, len(gpus)): list(map(int, gpus)) for name, gpus in tenants.items()}
    return names(place_on_gpus(nodes, RoleSettings(**layout), share))


def test_a_worker_stays_on_the_fullest_node_that_holds_it():
    assert on({"a": "00000000", "b": "11110000", "c": "11111100"}, tp=4) == "bbbb"


def test_a_worker_spans_nodes_where_it_must_and_its_tp_groups_do_not():
    assert on({"a": "0", "b": "0", "c": "0", "d": "0"}, tp=4) == "abcd"
    assert on({"a": "000000", "b": "000000"}, tp=4, pp=2) == "aaaabbbb"
    assert on({"a": "0", "b": "000", "c": "00"}, tp=4) == "bbbc"


def test_gpus_are_shared_last_and_least_and_never_within_a_worker():
    sparks = dict.fromkeys("abcd", "1")
    assert on(sparks, tp=4) is None
    assert on(sparks, share=True, tp=4) == "abcd"
    assert on({"a": "21", "b": "0"}, share=True) == "b"
    assert on({"a": "22", "b": "21"}, share=True) == "b"
    assert on({"a": "0"}, share=True, tp=2) is None


@given(st.lists(st.integers(0, 8), max_size=6), st.integers(1, 8), st.integers(1, 4))
def test_whatever_has_room_is_placed_within_it(sizes, tp, pp):
    room = {node(str(number)): size for number, size in enumerate(sizes)}
    chosen = fit_ranks(room, tp, pp)
    assert (chosen is None) == (sum(sizes) < tp * pp)
    if chosen:
        assert len(chosen) == tp * pp
        assert all(count <= room[own] for own, count in Counter(chosen).items())
        whole = sum(len(set(chosen[first : first + tp])) == 1 for first in range(0, tp * pp, tp))
        assert whole == min(pp, sum(size // tp for size in sizes))


def test_on_cpus_workers_spread_and_more_ranks_than_cores_still_start():
    head, a, b = node("h"), node("a", cpus=2), node("b", cpus=2)
    assert names(place_on_cpus({a: 1, b: 0}, RoleSettings(tp=2))) == "bb"
    assert names(place_on_cpus({a: 0, b: 0}, RoleSettings(tp=3))) == "aab"
    assert names(place_on_cpus({a: 0, b: 0}, RoleSettings(tp=5))) == "aaaaa"
    assert names(place_on_cpus({head: 4}, RoleSettings(tp=2))) == "hh"
    assert place_on_cpus({}, RoleSettings()) is None


@pytest.mark.parametrize(
    ("selector", "matching"), [("x", "a"), ("!x", "bc"), ("in(x, y)", "ab"), ("!in(x,y)", "c")]
)
def test_labels_select_as_rays_do(selector, matching):
    nodes = [node("a", rack="x"), node("b", rack="y"), node("c")]
    assert names([own for own in nodes if matches_labels(own, {"rack": selector})]) == matching


def test_what_is_lacking_is_named():
    tenants = {node("a", 4, rack="x"): [0, 1, 1], node("b", 2): [0, 0]}
    assert explain_shortage(tenants, RoleSettings(node_labels={"rack": "z"})) == (
        "needs a node labelled rack=z, and there is none: a has rack=x; b has no rack"
    )
    assert explain_shortage(tenants, RoleSettings(tp=4, pp=2)) == (
        "needs 8 GPUs (tp 4 x pp 2), and lacks 5. Free: a 1 of 4, b 2 of 2"
    )
    labelled = explain_shortage(tenants, RoleSettings(tp=2, node_labels={"rack": "x"}))
    assert "on nodes labelled rack=x, and lacks 1" in labelled and "cluster.mps" in labelled


def test_back_off_doubles_up_to_a_minute_and_forgets_after_a_good_run():
    now = 0
    backoff = Backoff(lambda: now)
    assert [backoff.record_failure() for _ in range(9)] == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    for served, wait in [(59, 60), (60, 0.5), (1, 1)]:
        backoff.record_serving()
        now += served
        assert backoff.record_failure() == wait


def test_a_node_finds_its_own_copy_of_the_model_and_refuses_another(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "head"))
    shutil.copytree(zoo.tiny("llama"), tmp_path / "head" / "model")
    drawn = build_worker_configs(parse_settings({"model": "~/model"}), open_model("~/model"))[
        "decode"
    ]
    (tmp_path / "head").rename(tmp_path / "node")
    with pytest.raises(ConfigError, match="on b: ~/model: no such folder"):
        with_local_models(drawn, "b")
    monkeypatch.setenv("HOME", str(tmp_path / "node"))
    assert with_local_models(drawn, "b").source.folder == tmp_path / "node" / "model"
    shutil.copytree(zoo.tiny("llama", rms_norm_eps=0.01), tmp_path / "head" / "model")
    with pytest.raises(ConfigError, match=r"on b: .* holds other weights or another config"):
        with_local_models(drawn, "b")


ON_RAY = """
import asyncio, json, os
from kvspan.cluster.runtime.connection import connect
from kvspan.core.errors import ConfigError
from kvspan.core.settings import ClusterSettings, RoleSettings

class Probe:
    def gpu(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]

async def main():
    import ray
    from kvspan.cluster.runtime.nodes import kill
    from kvspan.cluster.runtime.reservations import Reservations

    async def gpus(devices):
        actors = [device.start(Probe) for device in devices]
        seen = sorted(await asyncio.gather(*(actor.gpu.remote() for actor in actors)))
        for actor in actors:
            kill(actor)
        return seen

    seen, pair = {}, RoleSettings(tp=2)
    ours = Reservations(ClusterSettings(mps=True), gpus=True)
    first, second = await ours.take("one", pair), await ours.take("two", pair)
    seen["first"] = await gpus(first)
    ours.give_back(first)
    seen["second"] = await gpus(second)
    theirs = Reservations(ClusterSettings(), gpus=True)
    try:
        await theirs.take("decode-0", pair)
    except ConfigError as error:
        seen["refusal"] = str(error)
    ours.give_back(second)
    theirs.give_back(await theirs.take("decode-0", RoleSettings(tp=3)))
    seen["groups"] = [group["state"] for group in ray.util.placement_group_table().values()]
    print(json.dumps(seen))

with connect(ClusterSettings()):
    asyncio.run(main())
"""


def test_ray_deals_out_gpus_as_planned(tmp_path):
    """The three GPUs are only a number that Ray is told."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {"HOME": str(tmp_path), "RAY_OVERRIDE_RESOURCES": '{"GPU": 3}'}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-c", ON_RAY]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    first, second = set(seen["first"]), set(seen["second"])
    assert len(first) == len(second) == 2 and first | second == set("012")
    assert seen["refusal"].startswith("decode-0 needs 2 GPUs (tp 2 x pp 1), and lacks 2")
    assert seen["groups"] == ["REMOVED"] * 3
