"""Starting and stopping the MPS daemon, tested against a stand-in for NVIDIA's control program."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kvspan.cluster.mps import CONTROL, PIPE_VARIABLE, MpsDaemon
from kvspan.core.errors import ConfigError, DeploymentError
from support import SUPPORT, zoo
from support.deployed import Server, wait_until
from support.namespaces import Namespace, write_program
from support.workers import tokens


def control(folder, *flags, command="get_server_list"):
    environment = os.environ | {PIPE_VARIABLE: str(folder)}
    output = subprocess.DEVNULL if flags else subprocess.PIPE
    return subprocess.run([CONTROL, *flags], input=command.encode(), env=environment, stdout=output)


def daemon_in(folder):
    return psutil.Process(int(control(folder).stdout))


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(autouse=True)
def another_job(tmp_path_factory, monkeypatch):
    """Run another job's daemon, which the environment points at. No test may disturb it."""
    folder = tmp_path_factory.mktemp("mps")
    program = SUPPORT / "mps_stand_in.py"
    write_program(folder, CONTROL, f'exec {sys.executable} -S {program} "$@"')
    monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv(PIPE_VARIABLE, str(folder))
    control(folder, "-d")
    other_daemon = daemon_in(folder)
    yield folder
    assert daemon_in(folder) == other_daemon
    control(folder, command="quit")


def test_a_daemon_is_private_and_is_started_again_only_if_it_does_not_answer():
    daemon = MpsDaemon()
    folder = daemon.ensure_running()
    first = daemon_in(folder)
    assert Path(folder).stat().st_mode & 0o777 == 0o700
    assert daemon_in(daemon.ensure_running()) == first
    first.kill()
    wait_until(lambda: has_exited(first))
    second = daemon_in(daemon.ensure_running())
    daemon.close()
    wait_until(lambda: has_exited(second))
    assert second != first and not os.path.exists(folder)


def test_only_the_named_clients_are_terminated(caplog):
    with contextlib.closing(MpsDaemon()) as daemon:
        clients = Path(daemon.ensure_running(), "clients")
        clients.write_text("11 12 13")
        daemon.terminate_clients([11, 13, 14])
        assert clients.read_text() == "12"
    assert "did not end" not in caplog.text


def test_a_daemon_quits_when_its_owner_is_killed():
    script = (
        "from kvspan.cluster.mps import MpsDaemon\n"
        "daemon = MpsDaemon()\n"
        "print(daemon.ensure_running())\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], text=True, **pipes) as owner:
        folder = owner.stdout.readline().strip()
        daemon_process = daemon_in(folder)
        owner.kill()
        wait_until(lambda: has_exited(daemon_process) and not os.path.exists(folder))


def test_a_program_that_is_missing_or_fails_is_named(tmp_path, monkeypatch):
    write_program(tmp_path, CONTROL, "echo no driver; exit 1")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        with pytest.raises(ConfigError, match=f"cluster.mps: {CONTROL} is not on PATH"):
            MpsDaemon()
        patch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}")
        with (
            contextlib.closing(MpsDaemon()) as daemon,
            pytest.raises(DeploymentError, match="driver"),
        ):
            daemon.ensure_running()


def test_a_deployment_asks_for_no_outside_address_and_sigkill_leaves_nothing(tmp_path, another_job):
    model = zoo.tiny("gemma3_text", tokenizer=True)
    settings = {"prefill": {"replicas": 0}, "cluster": {"mps": True}}
    with (
        contextlib.closing(Namespace("localhost")) as namespace,
        namespace.use_network(),
        Server(tmp_path, model, **settings) as server,
    ):
        server.ready().check(tokens(20))
        (folder,) = server.wait_for_output(r"MPS daemon in (\S+)").groups()
        daemon_process = daemon_in(folder)
        assert namespace.count_no_route_errors() == 0
        server.descendants()
        server.process.kill()
        wait_until(
            lambda: (
                has_exited(daemon_process)
                and not os.path.exists(folder)
                and not server.descendants()
            )
        )
