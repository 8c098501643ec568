"""A span over real verbs. It runs wherever an RDMA port is active, Soft-RoCE included."""

import pytest
import torch

from kvspan.core.parallel import ParallelConfig
from kvspan.core.settings import TransferSettings
from kvspan.transfer.staging.commands import Fetch, Gather
from kvspan.transfer.transport.base import ReadRange
from kvspan.transfer.transport.fabric import NetworkConfig
from kvspan.transfer.transport.nics import SYSFS, nearest_ports
from kvspan.transfer.transport.nixl import NixlTransport
from kvspan.transfer.transport.select import select_transport
from support import spans

needs_rdma = pytest.mark.skipif(not nearest_ports(None), reason="no RDMA port is active")
LARGEST_PACKET = 4096


def packets_sent():
    """By every RDMA port. Soft-RoCE has the first counter, and hardware the second."""
    names = "hw_counters/sent_pkts", "counters/port_xmit_packets"
    files = [file for name in names for file in SYSFS.glob(f"class/infiniband/*/ports/*/{name}")]
    return sum(int(file.read_text()) for file in files)


class TransportFeed(spans.DirectFeed):
    async def fetch(self, chunk, loads, buffer, ranks):
        def order(load):
            reads = [
                (
                    self.sender.stagings[parcel.holder].transport.endpoint,
                    [ReadRange(parcel.remote, buffer.offset + parcel.local, parcel.size)],
                )
                for parcel in load.segments
            ]
            return Fetch(load, buffer.offset, reads)

        async with self._turn:
            gathers = [
                Gather(load, 0) for load in self.offering.rank_chunks(chunk, self.sender.req_blocks)
            ]
            await self.sender.order(gathers)
            buffer.lend(ranks.order([order(load) for load in loads]))
            await buffer.returned()


def move_span(connect):
    """A hybrid span from one rank to two. Returns its bytes, the packets sent, and the fabrics."""
    length = 200
    caches = (
        (spans.attention(4, 24),),
        (spans.attention(4, 24, reach="sliding", extent=64),),
        (spans.recurrent(4, 8),),
    )
    sender = spans.End(caches, length, kernels="torch")
    receiver = spans.End(caches, length, ParallelConfig(len(caches), 2, 1, 1), kernels="torch")
    values = spans.random_values(caches, length)
    sender.write(lambda key, dtype: [values[key]])
    stagings = sender.stagings + receiver.stagings
    try:
        for staging in stagings:
            staging.transport = connect(staging.memory)
        before = packets_sent()
        moved = spans.deliver(TransportFeed(sender, receiver, 1 << 17), receiver)
        packets = packets_sent() - before
        fabrics = {staging.transport.fabric for staging in receiver.stagings}
    finally:
        for staging in stagings:
            staging.close()
    arrived = receiver.snapshot()
    for storage in receiver.storages:
        storage.pool.fill_(0xFF)
    receiver.write(lambda key, dtype: [values[key]])
    assert torch.equal(arrived, receiver.snapshot())
    return sum(moved.values()), packets, fabrics


@needs_rdma
@pytest.mark.parametrize("required", [True, False])
def test_a_span_crosses_real_verbs(monkeypatch, required):
    monkeypatch.delenv("UCX_NET_DEVICES")
    # Within one host UCX would rather copy. TCP stays on offer, and must not be taken.
    monkeypatch.setenv("UCX_TLS", "rc_verbs,ud_verbs,tcp,self")
    settings = TransferSettings(require_rdma=required)
    size, packets, fabrics = move_span(select_transport(settings, torch.device("cpu"), "127.0.0.1"))
    print(f"{size:,} bytes in {packets:,} packets by {fabrics}")
    if required:
        assert fabrics == {"rdma"}
    # Where a NIC is slower than loopback, UCX may take TCP. Then the transport must say so.
    assert (fabrics == {"rdma"}) == (packets >= size / LARGEST_PACKET > 40)


def test_a_span_that_goes_by_tcp_says_so(monkeypatch):
    """Beside an RDMA port, this is the control for the test above."""
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.setenv("UCX_TLS", "tcp")
    network = NetworkConfig("lo", tuple(port.name for port in nearest_ports(None)))
    size, packets, fabrics = move_span(lambda memory: NixlTransport(memory, network))
    print(f"{size:,} bytes in {packets:,} packets by {fabrics}")
    assert fabrics == {"tcp"}
