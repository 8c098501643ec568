"""`cache_size: auto`, which the engine uses only on a GPU, run on the CPU."""

import dataclasses
import functools
import threading
from types import SimpleNamespace

import pytest
import torch

from kvspan.core.errors import ConfigError
from kvspan.core.setting_types import GiB, MiB
from kvspan.core.settings import parse_settings
from kvspan.engine.config import build_worker_configs
from kvspan.engine.executor import memory
from kvspan.engine.executor.rank import Rank
from kvspan.kernels.device import measure_spare_memory
from kvspan.kernels.interface import Ops
from kvspan.kernels.reference import TorchOps
from support import workers, zoo
from support.workers import in_loop, make_config, node, tokens


@pytest.fixture
def rooms(monkeypatch):
    """Return a list for the spare bytes that each rank will measure, as if on a GPU."""
    sizes = []
    lock = threading.Lock()

    def measure_room(*_):
        with lock:
            return sizes.pop()

    monkeypatch.setattr(
        workers, "build_worker_configs", functools.partial(build_worker_configs, on_gpu=True)
    )
    monkeypatch.setattr(memory, "_measure_room", measure_room)
    return sizes


def test_auto_is_the_default_and_one_gibibyte_without_a_gpu():
    assert parse_settings({"model": "m"}).decode.cache_size is None
    assert make_config(zoo.tiny("llama"), cache_size=" Auto").settings.cache_size == GiB
    for value, cause in [(None, "has no value"), (0, "greater than 0"), ("lots", "a size")]:
        with pytest.raises(ConfigError, match=rf"decode\.cache_size: .*{cause}"):
            parse_settings({"model": "m", "decode": {"cache_size": value}})


@in_loop
async def test_all_ranks_take_the_least_room_and_their_models_follow(rooms, monkeypatch):
    # The steps that are captured before the cache is sized must not outlive it.
    monkeypatch.setattr(Ops, "uses_buckets", True)
    monkeypatch.setattr(Ops, "captures_ahead", True)
    rooms += [9 * MiB, 3 * MiB + 5, 4 * MiB, 2 * GiB]
    async with node(zoo.tiny("qwen3_5_text"), cache_size="auto", tp=2, pp=2) as worker:
        assert [len(rank.storage.pool) for rank in worker.ranks] == [3 * MiB] * 4
        assert 2.5 * MiB < worker.service.report().cache_bytes <= 3 * MiB
        await worker.check([tokens(70), tokens(9)], max_tokens=3)


def test_the_scales_of_an_fp8_cache_follow_too(rooms):
    rooms.append(MiB)
    config = make_config(zoo.tiny("llama"), cache_size="auto", kv_dtype="fp8")
    storage = Rank(config, TorchOps(torch.float32)).storage
    before = storage.layer(1)["value"]
    storage.resize(2 * MiB)
    after = storage.layer(1)["value"]
    assert before.data.is_set_to(after.data)
    assert before.scales.is_set_to(after.scales)


@pytest.mark.parametrize(
    ("room", "advice"), [(MiB, r"set max_model_len to \d+ or less, or raise"), (-GiB, "; raise tp")]
)
def test_too_little_room_is_refused_with_the_length_that_fits(rooms, room, advice):
    rooms.append(room)
    config = make_config(zoo.tiny("llama"), cache_size="auto", max_model_len=2048)
    config = dataclasses.replace(config, ranks_per_gpu=2)
    with pytest.raises(ConfigError, match=f"GPU that 2 ranks share.*not 2048.*{advice}"):
        Rank(config, TorchOps(torch.float32))


def test_ranks_that_share_a_gpu_get_the_same_whichever_loads_first(monkeypatch):
    gpu = SimpleNamespace(free=69 * GiB, is_integrated=False)
    for name, value in {
        "synchronize": lambda _: None,
        "mem_get_info": lambda _: (gpu.free, 80 * GiB),
        "memory_reserved": lambda _: 10 * GiB,
        "get_device_properties": lambda _: gpu,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    device = torch.device("cuda", 0)
    assert 60 * GiB < measure_spare_memory(device, 1) < 67 * GiB
    first = measure_spare_memory(device, 2)
    gpu.free -= first + 11 * GiB
    assert measure_spare_memory(device, 2) == first > 25 * GiB
    gpu.free = 5 * GiB  # another program has the rest
    assert measure_spare_memory(device, 2) < 4 * GiB
