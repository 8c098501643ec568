"""The Admin service, through the commands that call it."""

import asyncio
import threading

import grpc
import pytest
import typer
from typer.testing import CliRunner

from kvspan.cli.admin import COMMANDS
from kvspan.core.channels import bearer_metadata
from kvspan.core.errors import ConfigError, DeploymentError
from kvspan.core.messages import Peer, PrefixSource, SaveResult, Token, Update
from kvspan.proto import admin_pb2, admin_pb2_grpc
from kvspan.router.admin_token import find_token
from support.scripted import WAIT, assert_unavailable, deploy, smollm2, wait_until

PROMPT = [5, 6, 7, 8]
LONG = list(range(500, 540))

app = typer.Typer()
for command in COMMANDS:
    app.command()(command)


def kvspan(served, *arguments):
    arguments = [*arguments, "--address", served.address]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output.strip()


class FakeCluster:
    """A ClusterAdmin that only renames and detaches workers. `scale` waits for `proceed`."""

    def __init__(self):
        self.calls = []
        self.drained = {}
        self.proceed = threading.Event()
        self.proceed.set()

    async def drain(self, name, seconds):
        num_answers = await self.served.router.drain(name, seconds)
        self.drained[name] = True
        return num_answers

    async def restore(self, name):
        await self.served.router.restore(name)
        self.drained[name] = False

    async def scale(self, role, replicas):
        self.calls.append((role, replicas))
        await asyncio.to_thread(self.proceed.wait, WAIT)
        if replicas > 2:
            raise DeploymentError("there is no GPU left")
        peers = [peer for peer in self.served.dispatcher.connections if peer.role == role]
        for peer in peers[replicas:]:
            await self.served.router.detach(peer.name)
        return [peer.name for peer in peers[:replicas]]

    async def switch(self, name, role):
        (old,) = [worker.peer for worker in self.served.workers if worker.peer.name == name]
        await self.served.router.drain(name)
        await self.served.router.detach(name)
        await self.served.router.attach([Peer(role, 7, old.address)])
        return f"{role}-7"

    async def stop_worker(self, name):
        await self.served.router.detach(name)


def test_a_drain_moves_the_span_and_ends_once_it_has_been_pulled():
    with deploy(prefill=1, decode=2) as served:
        first, second = served.decodes
        first.script = LONG[:3]
        stream = served.client.generate(PROMPT, max_tokens=4)
        assert first.submitted().prefill
        wait_until(lambda: not served.dispatcher.num_queued)
        draining = asyncio.run_coroutine_threadsafe(served.router.drain("decode-0"), served.loop)
        moved = second.submitted()
        assert (moved.output_tokens, moved.prefill) == (LONG[:3], None)
        assert moved.hints.source == PrefixSource(first.peer, len(PROMPT) + 3 - 1)
        assert served.states()["decode-0"] == "draining" and not draining.done()
        served.tell(second, Update([Token(moved.id, LONG[3], finish="length")]))
        assert draining.result(WAIT) == 1 and served.states()["decode-0"] == "drained"
        assert [token for reply in stream for token in reply.token_ids] == LONG[:4]
        assert first.aborts.empty() and served.dispatcher.recoveries["answer_drained"] == 1

        first.script = LONG
        second.script = LONG

        def workers_used():
            replies = [list(served.client.generate([n], max_tokens=1))[-1] for n in range(4)]
            return {reply.trace.decode_worker for reply in replies}

        assert workers_used() == {"decode-1"}
        assert kvspan(served, "restore", "decode-0") == "decode-0 is restored"
        assert "decode-0" in workers_used()


def test_a_drained_worker_stays_drained_when_it_is_attached_again():
    cluster = FakeCluster()
    with deploy(prefill=0, decode=2, cluster=cluster) as cluster.served:
        served = cluster.served
        peer = served.decodes[0].peer
        kvspan(served, "drain", "decode-0")
        assert cluster.drained == {"decode-0": True}
        served.run(served.router.attach([peer]))  # as after the worker's restart
        assert served.states()["decode-0"] == "drained"
        served.run(served.router.detach(peer.name))
        served.run(served.router.attach([peer], [peer.name]))  # as after the router's
        assert served.states()["decode-0"] == "drained"
        routes = [served.dispatcher.preview([n]) for n in range(4)]
        assert peer not in {route.decode for route in routes}
        kvspan(served, "restore", "decode-0")
        assert cluster.drained == {"decode-0": False} and served.states()["decode-0"] == "ready"


def test_a_worker_that_the_supervisor_gave_up_gets_no_work_although_it_answers():
    with deploy(prefill=0, decode=2) as served:
        first, second = served.decodes
        with served.client.generate(PROMPT):
            first.submitted()
            served.run(served.router.abandon(first.peer))
            assert second.submitted().prompt.tokens == PROMPT
        assert served.dispatcher.registry._tasks[first.peer].cancelled()
        assert served.states() == {"decode-0": "dead", "decode-1": "ready"}
        served.run(served.router.attach([first.peer]))
        assert served.states()["decode-0"] == "ready"


def test_a_drain_that_runs_out_of_time_recomputes():
    with deploy(prefill=1, decode=2) as served:
        first, second = served.decodes
        first.deaf_to_pauses = True
        with served.client.generate(PROMPT):
            stuck = first.submitted()
            assert kvspan(served, "drain", "decode-0", "--seconds", "0.1").endswith("moved: 1")
            assert first.aborted() == stuck.id
            assert second.submitted().prefill == served.prefills[0].peer
            kvspan(served, "drain", "prefill-0", "--seconds", "0")
            assert second.submitted().prefill is None


@pytest.mark.parametrize("pauses", [True, False])
def test_an_answer_that_is_drained_late_into_an_outage_does_not_wait_for_ever(pauses):
    with deploy(prefill=0, decode=2, failover_seconds=0) as served:
        first, second = served.decodes
        first.deaf_to_pauses = True
        stream = served.client.generate(PROMPT, timeout=3)
        stuck = first.submitted()
        drain = served.router.drain("decode-0", WAIT if pauses else 0.5)
        draining = asyncio.run_coroutine_threadsafe(drain, served.loop)
        wait_until(lambda: served.states()["decode-0"] == "draining")
        served.kill(second)
        wait_until(lambda: served.states()["decode-1"] == "dead")
        if pauses:
            served.tell(first, Update(paused=[stuck.id]))
        assert_unavailable(stream, "no worker is available")
        assert draining.result(WAIT) == 1


def test_scale_switch_and_stop_reach_the_cluster():
    cluster = FakeCluster()
    with deploy(prefill=2, decode=2, cluster=cluster) as cluster.served:
        served = cluster.served
        assert kvspan(served, "scale", "prefill", "1") == "prefill workers: prefill-0"
        assert kvspan(served, "switch", "decode-1") == "decode-1 is now prefill-7"
        assert kvspan(served, "drain", "prefill-0", "--stop").startswith("prefill-0 is stopped")
        assert served.states() == {"decode-0": "ready", "prefill-7": "ready"}
        kvspan(served, "drain", "prefill-7")
        for cause, *arguments in [
            ("no GPU left", "scale", "decode", "3"),
            ("decode takes from 1", "scale", "decode", "0"),
            ("must be prefill or decode", "scale", "both", "1"),
            ("last decode worker", "switch", "decode-0"),
            ("last decode worker", "drain", "decode-0", "--stop"),
            ("last worker in rotation", "drain", "decode-0"),
            ("seconds: must be", "drain", "decode-0", "--seconds", "nan"),
            ("no worker is named 'decode-9'; there are decode-0, ", "drain", "decode-9"),
        ]:
            with pytest.raises(DeploymentError, match=cause):
                kvspan(served, *arguments)
        assert served.states() == {"decode-0": "ready", "prefill-7": "drained"}


def test_operations_overlap_and_outlive_their_callers():
    cluster = FakeCluster()
    cluster.proceed.clear()
    with (
        deploy(prefill=2, cluster=cluster) as cluster.served,
        grpc.insecure_channel(cluster.served.address) as channel,
    ):
        stub = admin_pb2_grpc.AdminStub(channel)
        token = bearer_metadata(find_token(cluster.served.address))
        to_one = admin_pb2.ScaleRequest(role="prefill", replicas=1)
        abandoned = stub.Scale.future(to_one, metadata=token)
        wait_until(lambda: cluster.calls)
        assert kvspan(cluster.served, "drain", "prefill-1").startswith("prefill-1 is drained")
        abandoned.cancel()
        assert len(cluster.served.states()) == 3
        cluster.proceed.set()
        wait_until(lambda: len(cluster.served.states()) == 2)


def test_a_snapshot_names_each_worker_that_could_not_save():
    with deploy(prefill=2) as served:
        assert kvspan(served, "checkpoint").count("32 tokens") == 3
        served.decode.saved = SaveResult([], 0, 0, "the disk is full")
        served.kill(served.prefills[1])
        with pytest.raises(DeploymentError, match=r"prefill-1: .*; decode-0: the disk is full"):
            kvspan(served, "checkpoint")
        with pytest.raises(DeploymentError, match="without a cluster"):
            kvspan(served, "scale", "decode", "2")


def test_a_generated_token_is_private_and_goes_with_its_router(tmp_path, monkeypatch):
    smollm2()  # found before the cache folder moves
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with deploy() as served:
        (file,) = (tmp_path / "kvspan" / "admin").iterdir()
        assert file.stat().st_mode & 0o777 == 0o600
        assert find_token(f"localhost:{served.grpc_port}") == file.read_text()
        assert find_token(f"127.0.0.2:{served.grpc_port}") is None
        with pytest.raises(DeploymentError, match="wrong or missing admin token"):
            kvspan(served, "checkpoint", "--token", "guess")
    assert not file.exists()
    with deploy(admin_token="chosen") as served:
        with pytest.raises(ConfigError, match="KVSPAN_ADMIN_TOKEN"):
            kvspan(served, "checkpoint")
        monkeypatch.setenv("KVSPAN_ADMIN_TOKEN", "chosen")
        assert "decode-0" in kvspan(served, "checkpoint")
