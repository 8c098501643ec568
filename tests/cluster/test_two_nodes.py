"""Two Ray nodes in network namespaces, started by the launchers."""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from support import zoo
from support.deployed import Api, Command, Server, wait_until, write_settings
from support.namespaces import two_hosts, write_program
from support.workers import tokens

SMALL = {"cache_size": "64MiB"}
ON_B = {"node_labels": {"kvspan/host": "b"}}


@pytest.fixture(scope="module")
def model():
    return zoo.tiny("qwen3_5_text", tokenizer=True)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1}')
    # Otherwise UCX would copy directly between the processes, bypassing the network.
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.delenv("UCX_NET_DEVICES")
    with two_hosts(tmp_path) as pair:
        yield pair


def ray_job(launcher, *arguments):
    command = [sys.executable, "-m", "ray.scripts.scripts", "job", *arguments]
    environment = os.environ | {
        "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265",
        "RAY_AUTH_MODE": "token",
        "HOME": str(launcher.folder),
        "no_proxy": "*",
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def actors(launcher):
    processes = []
    for process in launcher.descendants():
        with contextlib.suppress(psutil.Error):
            if re.match(r"ray::(Rank|Router)", process.name()):
                processes.append(process)
    return processes


def ready_workers(api):
    return {name for name, state in api.states().items() if state == "ready"}


def test_a_ray_job_loses_no_request_when_the_link_is_cut(tmp_path, hosts, model):
    a, b = hosts
    file = write_settings(
        tmp_path,
        model,
        {"http_port": 8000, "policy": "round_robin"},
        prefill=SMALL | ON_B,
        decode=SMALL | {"replicas": 3},
        cluster={"restart_seconds": 12},
    )
    with Command(tmp_path, "launch", "hosts", "--hosts=a,b", "--shell=enter {host}") as launcher:
        launcher.wait_for_output("Ray takes jobs")
        project = tmp_path / "project"
        project.mkdir()
        file.rename(project / file.name)
        serve = [sys.executable, "-m", "kvspan", "serve", file.name]
        stop_wait = '--runtime-env-json={"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "60"}}'
        options = ["--submission-id=ours", "--no-wait", f"--working-dir={project}", stop_wait]
        ray_job(launcher, "submit", *options, "--", *serve)
        api = Api().connect("http://127.0.0.1:8000", model)
        try:
            wait_until(api.healthy)
            pids = {name: worker["pids"][0] for name, worker in api.workers().items()}
            workers_on_a = {name for name, pid in pids.items() if a.has_process(pid)}
            assert workers_on_a == {"decode-0", "decode-1"}
            cut_off = psutil.Process(pids["decode-2"])

            before = a.received_bytes()
            for seed in range(3):
                api.check(tokens(1500, seed))
            crossed = sum(
                api.workers()[name]["counters"]["transfer_bytes"] for name in workers_on_a
            )
            assert a.received_bytes() - before > crossed > 2 * 1499 * 512

            with api.under_load(clients=6):
                for _ in range(10):  # busy workers that share cores must stay ready
                    assert set(api.states().values()) == {"ready"}
                    time.sleep(0.3)
                assert a.count_no_route_errors() == b.count_no_route_errors() == 0
                wait_until(lambda: api.workers()["decode-2"]["running"])
                # Like a fault beyond a switch: host a's link stays up, but b no longer answers.
                b.run("ip address flush dev eth0")
                # Ray itself takes a minute to notice.
                wait_until(lambda: ready_workers(api) == workers_on_a, 40)
                assert api.healthy()
            assert b.count_no_route_errors()  # which shows that the counter works

            # decode-2 has no node label, so it restarts on a. prefill-0 must wait for b.
            wait_until(lambda: len(actors(launcher)) > 5)
            b.run("ip address add 10.0.0.2/24 dev eth0")
            # The old ranks on b answer again until Ray's kill reaches them, but must get no work.
            wait_until(lambda: api.states()["prefill-0"] == "ready")
            assert api.workers()["prefill-0"]["pids"] != [pids["prefill-0"]]
            wait_until(lambda: not cut_off.is_running())
            wait_until(lambda: api.states()["decode-2"] == "ready")
            assert a.has_process(api.workers()["decode-2"]["pids"][0])
            api.check(tokens(200))
            assert api.workers()["prefill-0"]["counters"]["prefill_tokens"] == 199
        except BaseException:
            print(launcher.output, ray_job(launcher, "logs", "ours"))
            raise

        assert len(actors(launcher)) == 5
        ray_job(launcher, "stop", "ours")
        wait_until(lambda: not actors(launcher), 20)
        launcher.process.terminate()
        assert launcher.finish() == 0


def test_under_slurm_a_worker_spans_nodes_with_separate_model_copies(tmp_path, hosts, model):
    """Stand-ins for sbatch, scontrol and srun run the batch script on this machine."""
    a, b = hosts
    write_program(tmp_path, "sbatch", f"cat > {tmp_path}/job; exec sh {tmp_path}/job")
    write_program(tmp_path, "scontrol", "printf 'a\\nb\\n'")
    write_program(
        tmp_path,
        "srun",
        'while [ "$1" != sh ]; do host=${1#--nodelist=}; shift; done; exec enter "$host" "$3"',
    )
    for host in hosts:
        shutil.copytree(model, host.home / "model")
    command = ("launch", "slurm", "--nodes=2")
    roles = {"prefill": SMALL | ON_B, "decode": SMALL | {"tp": 2}}
    with Server(tmp_path, "~/model", command=command, **roles) as server:
        server.ready(reference=model).check(tokens(300))
        decode = server.workers()["decode-0"]
        assert sorted(map(a.has_process, decode["pids"])) == [False, True]
        assert sorted(decode["nodes"]) == ["a", "b"] and decode["layout"]["tp"] == 2
        assert not re.search("fetching|downloading", server.output, re.IGNORECASE)
        assert decode["counters"]["transfers"] == 1
        assert re.search(r"decode-0: ready, .* spans by nixl", server.output)
        assert a.count_no_route_errors() == b.count_no_route_errors() == 0

        # One rank takes the other down with it. Both come back, and the prefill worker stays.
        prefill = server.workers()["prefill-0"]["pids"]
        ranks = [psutil.Process(pid) for pid in decode["pids"]]
        ranks[1].kill()
        server.check(tokens(50))
        wait_until(lambda: not ranks[0].is_running() and server.states()["decode-0"] == "ready")
        server.check(tokens(310))
        assert server.workers()["decode-0"]["counters"]["transfers"] == 1
        assert server.workers()["prefill-0"]["pids"] == prefill

        server.descendants()
        (batch,) = psutil.Process(server.process.pid).children()
        batch.terminate()
        assert server.finish() == 0
    assert "[a] " in server.output and "Stopped" in server.output
