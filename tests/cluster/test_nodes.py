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
    if nodes is None:
        return None
    return "".join(node.name for node in nodes)


def place(loads, share=False, **parallel):
    """Place one worker. For each node, `loads` has one digit per GPU: the ranks already on it."""
    gpu_loads = {node(name, len(digits)): list(map(int, digits)) for name, digits in loads.items()}
    return names(place_on_gpus(gpu_loads, RoleSettings(**parallel), share))


def test_a_worker_stays_on_the_fullest_node_that_holds_it():
    assert place({"a": "00000000", "b": "11110000", "c": "11111100"}, tp=4) == "bbbb"


def test_a_worker_spans_nodes_where_it_must_and_its_tp_groups_do_not():
    assert place({"a": "0", "b": "0", "c": "0", "d": "0"}, tp=4) == "abcd"
    assert place({"a": "000000", "b": "000000"}, tp=4, pp=2) == "aaaabbbb"
    assert place({"a": "0", "b": "000", "c": "00"}, tp=4) == "bbbc"


def test_gpus_are_shared_last_and_least_and_never_within_a_worker():
    sparks = dict.fromkeys("abcd", "1")
    assert place(sparks, tp=4) is None
    assert place(sparks, share=True, tp=4) == "abcd"
    assert place({"a": "21", "b": "0"}, share=True) == "b"
    assert place({"a": "22", "b": "21"}, share=True) == "b"
    assert place({"a": "0"}, share=True, tp=2) is None


@given(st.lists(st.integers(0, 8), max_size=6), st.integers(1, 8), st.integers(1, 4))
def test_a_worker_that_fits_is_placed_within_each_nodes_capacity(sizes, tp, pp):
    capacity = {node(str(number)): size for number, size in enumerate(sizes)}
    chosen = fit_ranks(capacity, tp, pp)
    assert (chosen is None) == (sum(sizes) < tp * pp)
    if chosen:
        assert len(chosen) == tp * pp
        assert all(count <= capacity[used] for used, count in Counter(chosen).items())
        tp_groups = [chosen[start : start + tp] for start in range(0, tp * pp, tp)]
        on_one_node = [group for group in tp_groups if len(set(group)) == 1]
        assert len(on_one_node) == min(pp, sum(size // tp for size in sizes))


def test_on_cpus_workers_spread_and_more_ranks_than_cores_still_start():
    head = node("h")
    a = node("a", cpus=2)
    b = node("b", cpus=2)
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
    selected = [candidate for candidate in nodes if matches_labels(candidate, {"rack": selector})]
    assert names(selected) == matching


def test_a_shortage_is_explained():
    gpu_loads = {node("a", 4, rack="x"): [0, 1, 1], node("b", 2): [0, 0]}
    assert explain_shortage(gpu_loads, RoleSettings(node_labels={"rack": "z"})) == (
        "needs a node labelled rack=z, and there is none: a has rack=x; b has no rack"
    )
    assert explain_shortage(gpu_loads, RoleSettings(tp=4, pp=2)) == (
        "needs 8 GPUs (tp 4 x pp 2), and lacks 5. Free: a 1 of 4, b 2 of 2"
    )
    labelled = explain_shortage(gpu_loads, RoleSettings(tp=2, node_labels={"rack": "x"}))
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
    settings = parse_settings({"model": "~/model"})
    config = build_worker_configs(settings, open_model("~/model"))["decode"]
    (tmp_path / "head").rename(tmp_path / "node")
    with pytest.raises(ConfigError, match="on b: ~/model: no such folder"):
        with_local_models(config, "b")
    monkeypatch.setenv("HOME", str(tmp_path / "node"))
    assert with_local_models(config, "b").source.folder == tmp_path / "node" / "model"
    shutil.copytree(zoo.tiny("llama", rms_norm_eps=0.01), tmp_path / "head" / "model")
    with pytest.raises(ConfigError, match=r"on b: .* holds other weights or another config"):
        with_local_models(config, "b")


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
    from kvspan.cluster.runtime.demand import GpuDemand
    from kvspan.cluster.runtime.nodes import kill_actor
    from kvspan.cluster.runtime.reservations import Reservations

    async def gpus(devices):
        actors = [device.start_actor(Probe) for device in devices]
        seen = sorted(await asyncio.gather(*(actor.gpu.remote() for actor in actors)))
        for actor in actors:
            kill_actor(actor)
        return seen

    seen = {}
    pair = RoleSettings(tp=2)
    ours = Reservations(ClusterSettings(mps=True), allow_gpus=True)
    first = await ours.acquire("one", pair)
    second = await ours.acquire("two", pair)
    seen["first"] = await gpus(first)
    ours.release(first)
    seen["second"] = await gpus(second)
    other_job = Reservations(ClusterSettings(), allow_gpus=True)
    try:
        await other_job.acquire("decode-0", pair)
    except ConfigError as error:
        seen["refusal"] = str(error)
    # The demand waits for the two GPUs, and hands them on as soon as it has them.
    demand = GpuDemand()
    await demand.update([pair])
    seen["available"] = await other_job.count_available_gpus([pair])
    seen["asked"] = [group["state"] for group in ray.util.placement_group_table().values()]
    ours.release(second)
    while demand._groups:
        await demand.update([pair])
    other_job.release(await other_job.acquire("decode-0", RoleSettings(tp=3)))
    seen["groups"] = [group["state"] for group in ray.util.placement_group_table().values()]
    print(json.dumps(seen))

with connect(ClusterSettings()):
    asyncio.run(main())
"""


def test_ray_assigns_gpus_as_planned(tmp_path):
    """Ray is told that it has three GPUs, which need not exist."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {"HOME": str(tmp_path), "RAY_OVERRIDE_RESOURCES": '{"GPU": 3}'}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-c", ON_RAY]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    first = set(seen["first"])
    second = set(seen["second"])
    assert len(first) == len(second) == 2 and first | second == set("012")
    assert seen["refusal"].startswith("decode-0 needs 2 GPUs (tp 2 x pp 1), and lacks 2")
    assert seen["groups"] == ["REMOVED"] * 4
    assert seen["asked"].count("PENDING") == 1 and seen["available"] == 0
