"""`kvspan doctor` and the transport settings, tested through the command on a real Ray."""

import json
import os
import re
import secrets
import socket

import pytest

from kvspan.transfer.transport.nics import nearest_ports
from support import zoo
from support.deployed import Command, Server
from support.namespaces import two_hosts
from support.workers import tokens


@pytest.mark.skipif(bool(nearest_ports(None)), reason="an RDMA port is active")
def test_on_one_node_the_doctor_names_each_fault_and_fails(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = f"router.http_port={taken.getsockname()[1]}", "router.grpc_port=0"
        options = [f"--set={setting}" for setting in (*settings, "transfer.require_rdma=true")]
        with Command(tmp_path, "doctor", *options) as doctor:
            assert doctor.finish() == 1
    assert re.findall(r"fail  (\w+)", doctor.output) == ["ports", "NICs", "transfer"], doctor.output
    assert "transfer.require_rdma: this node has no active RDMA port" in doctor.output


def test_the_doctor_times_a_transfer_each_way_between_two_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("UCX_TLS", "tcp")  # otherwise UCX would bypass the network
    monkeypatch.delenv("UCX_NET_DEVICES")
    (tmp_path / "doctor").mkdir()
    with (
        two_hosts(tmp_path) as (a, b),
        Command(tmp_path, "launch", "hosts", "--hosts=a,b", "--shell=enter {host}") as launcher,
    ):
        launcher.wait_for_output("Ray takes jobs")
        options = "--address=10.0.0.1:6379", "--set=transfer.staging_size=8MiB", "--json"
        with Command(tmp_path / "doctor", "doctor", *options) as doctor:
            assert doctor.finish() == 0, doctor.output
        assert min(a.received_bytes(), b.received_bytes()) > 5 * 4 << 20
        assert a.count_no_route_errors() == b.count_no_route_errors() == 0
        launcher.process.terminate()
        launcher.finish()
    rows = json.loads(re.search(r"^\[$.*^\]$", doctor.output, re.S | re.M)[0])
    for node in "ab":
        topics = {row["topic"] for row in rows if row["where"] == node}
        assert topics >= {"versions", "devices", "NICs", "memlock"}
    transfers = {row["where"]: row["text"] for row in rows if row["topic"] == "transfer"}
    assert set(transfers) == {"a -> b", "b -> a"}
    assert all("GB/s by nixl over tcp" in text for text in transfers.values())


def test_a_deployment_on_ucx_answers_correctly_and_names_its_fabric(tmp_path):
    pytest.importorskip("libucxx")
    model = zoo.tiny("qwen3_5_text", tokenizer=True)
    small = {"cache_size": "64MiB"}
    with Server(
        tmp_path, model, transfer={"backend": "ucx"}, prefill=small, decode=small
    ) as server:
        server.ready().check(tokens(300))
        decode = server.workers()["decode-0"]
        assert (decode["transport"], decode["fabric"]) == ("ucx", "tcp")
        assert decode["counters"]["transfers"] == 1
        assert "spans by ucx over tcp" in server.output
        server.process.terminate()
        assert server.finish() == 0
