"""Run the `reuse` benchmark with prefill and decode in two network namespaces, on a slow link.

    python tests/shaped_link.py [--rate 1gbit]

It needs root and `tc`. It is a measurement, so pytest does not run it.
"""

import argparse
import os
import tempfile
from pathlib import Path

import conftest  # noqa: F401  (keeps Ray on loopback)

import kvspan
from kvspan.bench.micro.reuse import measure_on
from kvspan.bench.micro.suite import SMALL_MODEL
from kvspan.models.loading.source import open_model
from support.deployed import Server
from support.namespaces import two_hosts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", default="1gbit")
    rate = parser.parse_args().rate
    model = open_model(SMALL_MODEL).folder
    os.environ["UCX_TLS"] = "tcp"  # otherwise UCX would bypass the network
    del os.environ["UCX_NET_DEVICES"]
    with tempfile.TemporaryDirectory() as folder, two_hosts(Path(folder)) as (a, b):
        for host in (a, b):
            host.run(f"tc qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 50ms")
        command = ("launch", "hosts", "--hosts=a,b", f"--shell={folder}/bin/enter {{host}}")
        roles = {
            "prefill": {"node_labels": {"kvspan/host": b.name}},
            "decode": {"node_labels": {"kvspan/host": a.name}},
        }
        with Server(folder, model, command=command, max_model_len=8192, **roles) as server:
            with kvspan.Client(server.ready().grpc_address) as client:
                for figure in measure_on(client):
                    print(*figure.row(), sep=", ")
            print(f"{a.received_bytes() / 2**20:,.0f} MiB crossed the link")
            server.process.terminate()
            assert server.finish() == 0


if __name__ == "__main__":
    main()
