"""Whole deployments: real Ray actors, NIXL between processes, and the official openai client."""

import functools
import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import psutil
import pytest

import kvspan
from kvspan.cli.shard import shard
from support import zoo
from support.deployed import Command, Server, wait_until
from support.workers import tokens

SMALL = {"cache_size": "64MiB"}


@pytest.fixture(scope="module")
def model():
    return zoo.tiny("gemma3_text", tokenizer=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("serve")
    prefill = SMALL | {"replicas": 2}
    decode = SMALL | {"replicas": 2, "block_size": 48}
    cluster = {"restart_seconds": 12, "stop_seconds": 0.5}
    router = {"policy": "round_robin"}
    with Server(folder, model, router, prefill=prefill, decode=decode, cluster=cluster) as server:
        yield server.ready()


# The tests that share the server must run in this order, because the later ones change it.


def test_every_replica_takes_part_and_every_answer_is_right(server):
    prompts = [tokens(length) for length in range(40, 400, 45)]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(server.check, prompts[:1])
        )  # one alone first, so that the reference loads once
        list(pool.map(server.check, prompts[1:]))
    counters = {name: worker["counters"] for name, worker in server.workers().items()}
    prefill_tokens = [counts["prefill_tokens"] for counts in counters.values()]
    assert all(prefill_tokens)
    assert sum(counters[f"decode-{n}"]["transfers"] for n in (0, 1)) == len(prompts)
    assert sum(prefill_tokens) == sum(map(len, prompts))


def test_openai_and_grpc_clients_get_the_same_answers(server):
    messages = [{"role": "user", "content": "Grüß dich 🙂"}]
    options = {"messages": messages, "max_tokens": 20, "temperature": 0.8, "seed": 3, "n": 2}
    completion = server.openai.chat.completions.create(model=server.model, **options)
    texts = [choice.message.content for choice in completion.choices]
    by_http = ["", ""]
    by_grpc = ["", ""]
    for chunk in server.openai.chat.completions.create(model=server.model, stream=True, **options):
        for choice in chunk.choices:
            by_http[choice.index] += choice.delta.content or ""
    with kvspan.Client(server.grpc_address) as client:
        for reply in client.generate(**options):
            by_grpc[reply.choice] += reply.text
        *_, reply = client.generate(tokens(33), max_tokens=2)  # a prompt that no worker has cached
    assert texts == by_http == by_grpc and texts[0] != texts[1]
    assert (reply.trace.transport, set(reply.trace.group_bytes)) == ("nixl", {"sliding", "full"})
    with pytest.raises(openai.BadRequestError, match="top_p"):
        server.openai.chat.completions.create(model=server.model, top_p=2, **options)


def test_a_client_disconnect_frees_both_workers(server):
    with kvspan.Client(server.grpc_address) as client:
        streams = [
            client.generate(tokens(1000, n), max_tokens=1000, ignore_eos=True) for n in range(9)
        ]
        next(streams[0])
        assert any(worker["pages_in_use"] for worker in server.workers().values())
        for stream in streams:
            stream.close()

    def is_idle(worker):
        return not (worker["pages_in_use"] or worker["running"] or worker["waiting"])

    wait_until(lambda: all(map(is_idle, server.workers().values())))


def test_every_socket_is_on_loopback(server):
    addresses = set()
    for process in server.descendants():
        for connection in process.net_connections():
            for endpoint in filter(None, (connection.laddr, connection.raddr)):
                addresses.add(ipaddress.ip_address(endpoint.ip.removeprefix("::ffff:")))
    assert addresses and all(address.is_loopback for address in addresses), addresses


def pids(server):
    return {name: worker["pids"][0] for name, worker in server.workers().items()}


def admin(server, *arguments):
    command = [sys.executable, "-m", "kvspan", *arguments, "--address", server.grpc_address]
    return subprocess.run(command, capture_output=True, text=True)


def test_killed_and_frozen_workers_are_replaced_and_no_client_notices(server):
    before = pids(server)
    frozen = psutil.Process(before["decode-1"])
    with server.under_load(clients=2):
        wait_until(lambda: server.workers()["decode-1"]["running"])
        frozen.suspend()
        os.kill(before["prefill-0"], signal.SIGKILL)
        wait_until(lambda: server.states()["decode-1"] == "unresponsive")
    server.wait_for_output(r"decode-1 has been silent for \d+ s. Starting decode-1 again")
    assert re.search(r"prefill-0 rank 0 died.* Starting prefill-0 again in 0.5 s", server.output)
    wait_until(lambda: set(server.states().values()) == {"ready"})
    restarted = {name for name, pid in pids(server).items() if pid != before[name]}
    assert restarted == {"prefill-0", "decode-1"}
    wait_until(lambda: not frozen.is_running())


def test_a_killed_router_comes_back_on_its_ports_with_the_same_workers(server):
    before = pids(server)
    port = int(server.url.rpartition(":")[2])
    (router,) = {
        process
        for process in server.descendants()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
    }
    assert admin(server, "drain", "prefill-1").returncode == 0
    router.kill()
    server.wait_for_output("The router listens again")
    wait_until(lambda: server.healthy() and pids(server) == before)
    assert server.states()["prefill-1"] == "drained"
    server.check(tokens(70))


def test_roles_are_scaled_and_switched_while_serving(server):
    stopped = psutil.Process(pids(server)["prefill-1"])
    with server.under_load(clients=2):
        assert admin(server, "scale", "prefill", "0").stdout == "prefill workers: none\n"
        assert admin(server, "switch", "decode-0").stdout == "decode-0 is now prefill-0\n"
    assert "last decode worker" in admin(server, "drain", "decode-1", "--stop").stderr
    assert admin(server, "restore", "decode-1").returncode == 0
    assert server.states() == {"prefill-0": "ready", "decode-1": "ready"}
    assert server.workers()["prefill-0"]["groups"][0]["block_size"] == 16
    transfers = server.workers()["decode-1"]["counters"]["transfers"]
    server.check(tokens(80))
    assert server.workers()["decode-1"]["counters"]["transfers"] == transfers + 1
    assert not stopped.is_running()


def test_sigterm_ends_what_does_not_finish_in_time_and_leaves_nothing(server):
    with kvspan.Client(server.grpc_address) as client:
        endless = client.generate(tokens(5), max_tokens=2000, ignore_eos=True, n=64)
        next(endless)
        server.descendants()
        server.process.terminate()
        with pytest.raises(grpc.RpcError) as error:
            list(endless)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE
    assert server.finish() == 0
    assert "Traceback" not in server.output


def test_rank_actors_start_from_shards_and_ctrl_c_lets_answers_finish(tmp_path, model):
    roles = {"prefill": SMALL | {"tp": 2}, "decode": SMALL | {"pp": 2}}
    snapshot_dir = tmp_path / "snapshots"
    start_server = functools.partial(
        Server, tmp_path, tmp_path / "shards", checkpoint_dir=str(snapshot_dir), **roles
    )
    shard(str(model), tmp_path / "shards", tp=2)
    with start_server() as refused:
        assert refused.finish() == 1
        assert "kvspan: decode: " in refused.output and not refused.seen_processes
    shard(str(model), tmp_path / "shards", pp=2)
    with start_server() as server:
        server.ready(reference=model).check(tokens(300))
        workers = server.workers()
        assert len({pid for worker in workers.values() for pid in worker["pids"]}) == 4
        assert workers["decode-0"]["counters"]["transfers"] == 1
        assert workers["decode-0"]["bytes_per_token"] == [2 * 2 * 32 * 4, 0]
        with ThreadPoolExecutor(1) as pool:
            in_flight = pool.submit(server.generate, tokens(20), 200)
            wait_until(lambda: server.workers()["decode-0"]["running"])
            server.descendants()
            for _ in range(2):  # the second must not cut the clean-up short
                os.killpg(server.process.pid, signal.SIGINT)
                time.sleep(0.05)
        zoo.judge(model, *in_flight.result())
        assert server.finish() == 0
        assert "Traceback" not in server.output
    assert re.search(r"decode-0: saved [1-9]\d* tokens", server.output)
    assert any(snapshot_dir.iterdir())


def test_sigterm_while_ray_starts_is_a_clean_stop(tmp_path, model):
    with Server(tmp_path, model) as server:
        wait_until(server.descendants)
        server.process.terminate()
        assert server.finish() == 0
    assert "Stopped" in server.output


def test_a_port_in_use_is_named(tmp_path, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        router = {"http_port": taken.getsockname()[1], "disaggregate": "never"}
        with Server(tmp_path, model, router) as server:
            assert server.finish() == 1
    assert "kvspan: router.http_port" in server.output and "Traceback" not in server.output


def test_an_unsupported_model_is_refused_before_any_process_starts(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with Command(tmp_path, "serve", "--model", tmp_path) as command:
        assert command.finish() == 1
    assert (
        "gpt2" in command.output
        and "Traceback" not in command.output
        and not command.seen_processes
    )
