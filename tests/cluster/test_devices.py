"""How a rank takes its GPU and its network interface, tested with stand-ins for both."""

import json
import os
from types import SimpleNamespace

import openai
import pytest
import torch

from kvspan.cluster import replica as replica_module
from kvspan.cluster.configs import RoleConfigs, check_configs
from kvspan.cluster.replica import Replica
from kvspan.cluster.runtime.placement import ClusterNode
from kvspan.cluster.startup import SharedProgress
from kvspan.core.defaults import resolve_roles
from kvspan.core.errors import ConfigError
from kvspan.core.setting_types import MiB
from kvspan.core.settings import parse_settings
from kvspan.kernels.mesh import choose_nccl_interface
from kvspan.kernels.select import select_ops
from kvspan.models.loading.source import open_model
from support import patches, zoo
from support.deployed import NO_PROXY_OPENER, Api, Command
from support.workers import in_loop, make_config, tokens


@pytest.mark.parametrize(("given", "expected"), [("", "=lo"), ("^docker,lo", "^docker,lo")])
def test_a_users_nccl_interface_wins(monkeypatch, given, expected):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", given)
    choose_nccl_interface("127.0.0.1")
    assert os.environ["NCCL_SOCKET_IFNAME"] == expected


def test_a_rank_that_cannot_use_its_gpu_fails_with_cudas_reason(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.delenv("KVSPAN_KERNELS", raising=False)
    with pytest.raises(ConfigError, match=r"cannot use the GPU: .*too old .*KVSPAN_KERNELS=c"):
        select_ops("float32", has_gpu=True)
    assert select_ops("float32", "torch", has_gpu=True).device.type == "cpu"


@pytest.mark.parametrize(
    ("num_gpus", "values", "splits"),
    [
        (1, {}, False),
        (1, {"decode": {"max_running": 8}, "prefill": None}, False),
        (2, {}, True),
        (1, {"prefill": {"replicas": 1}}, True),
        (1, {"router": {"disaggregate": "always"}}, True),
        (1, {"cluster": {"mps": True}}, True),
    ],
)
def test_one_gpu_is_split_only_on_request(num_gpus, values, splits):
    settings = resolve_roles(parse_settings({"model": "m"} | values), num_gpus)
    assert ("prefill" in settings.roles) == splits


@in_loop
async def test_all_roles_get_the_length_that_the_smallest_cache_holds():
    source = open_model(str(zoo.tiny("llama")))
    configs = RoleConfigs(parse_settings({"model": "m", "prefill": {"replicas": 0}}), source, False)
    await configs.set_device(on_gpu=True)
    assert configs["decode"].settings.cache_size is None
    configs.agree_on_length([("decode", 1000), ("decode", 400)])
    await configs.add_role("prefill")
    for role in ("prefill", "decode"):
        assert (configs[role].max_model_len, configs[role].min_model_len) == (380, 380)

    given = RoleConfigs(parse_settings({"model": "m", "max_model_len": 400}), source, True)
    given.agree_on_length([("prefill", 400), ("decode", 1000)])
    assert given.max_model_len == 400


def test_settings_that_only_a_gpu_can_serve_pass_the_early_check():
    source = open_model(str(zoo.tiny("llama", max_position_embeddings=1 << 24)))
    settings = parse_settings({"model": "m", "max_model_len": 1 << 24})
    assert check_configs(settings, source, may_use_gpus=True).max_model_len == 1 << 24
    with pytest.raises(ConfigError, match="cache_size"):
        check_configs(settings, source, may_use_gpus=False)


class FakeCluster:
    """A deployment's context, with two GPUs and rank actors that only record their calls."""

    def __init__(self):
        self.settings = parse_settings({"model": "m", "decode": {"tp": 2}})
        self.secret = ""
        self.core_board = None
        self.local_node = ClusterNode("a", "a", "a")
        self.startup_progress = SharedProgress()
        self.reservations = self
        self.events = []
        self.gpu_loads = [2, 1]

    async def acquire(self, *_):
        return [self._make_device(index) for index in range(2)]

    def release(self, _):
        pass

    def count_ranks_on(self, _):
        return sum(self.gpu_loads)

    async def tokenizer_json(self, _):
        return None

    async def ensure_mps(self, _):
        return None

    async def terminate_mps_clients(self, _, pids):
        self.events.append(("terminate", pids))

    def _make_device(self, index):
        async def answer(value):
            return value

        def start(_, placement, __):
            self.events.append(("ranks on its GPU", placement.ranks_per_gpu))
            report = SimpleNamespace(
                device="cuda", kernels="triton", transport=None, fabric=None, cache_tokens=1
            )
            return answer(("address", report))

        methods = {
            "pid": lambda: answer(100 + index),
            "open_rendezvous": answer,
            "startup_phase": lambda: answer("loading"),
            "start": start,
        }
        actor = SimpleNamespace(**{key: SimpleNamespace(remote=f) for key, f in methods.items()})
        return SimpleNamespace(
            node=self.local_node,
            is_gpu=True,
            num_ranks=self.gpu_loads[index],
            start_actor=lambda _: actor,
        )


@in_loop
async def test_ranks_learn_who_shares_their_gpu_and_leave_mps_before_they_are_killed(monkeypatch):
    cluster = FakeCluster()
    monkeypatch.setattr(replica_module, "kill_actor", lambda _: cluster.events.append("kill"))
    replica = Replica(cluster, "decode", 0)
    for _ in range(2):
        await replica.reserve()
        await replica.start(config=make_config(zoo.tiny("llama")))
        await replica.kill()
        cluster.gpu_loads = [1, 1]  # the neighbour is down at the restart, and will be back
    started = [("ranks on its GPU", 2), ("ranks on its GPU", 1)]
    assert cluster.events == 2 * [*started, ("terminate", [100, 101]), "kill", "kill"]


def test_on_one_small_gpu_one_worker_serves_the_length_that_fits(tmp_path):
    model = zoo.tiny("llama", tokenizer=True, vocab_size=512, max_position_embeddings=1 << 16)
    environment = patches.patched_environment(tmp_path, patches.pretend_gpu, MiB)
    environment["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 1}'
    arguments = [f"--model={model}", "--set=router.http_port=0", "--set=router.grpc_port=0"]
    with Command(tmp_path, "serve", *arguments, **environment) as command:
        server = Api().connect(command.wait_for_output(r"at (http://\S+)/v1")[1], model)
        with NO_PROXY_OPENER.open(f"{server.url}/status") as reply:
            status = json.load(reply)
        (worker,) = status["workers"]
        length = status["max_model_len"]
        assert 0.9 * worker["cache_tokens"] < length < worker["cache_tokens"] < 1 << 16
        server.check(tokens(length - 2), 2)
        with pytest.raises(openai.BadRequestError):
            server.generate(tokens(length), 1)
