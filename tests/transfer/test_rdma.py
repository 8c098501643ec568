"""A span over real verbs. It runs wherever an RDMA port is active, Soft-RoCE included."""

import pytest
import torch

from kvspan.core.parallel import ParallelConfig
from kvspan.core.settings import TransferSettings
from kvspan.transfer.staging.commands import Fetch
from kvspan.transfer.transport.base import ReadRange
from kvspan.transfer.transport.fabric import NetworkConfig
from kvspan.transfer.transport.nics import SYSFS, nearest_ports
from kvspan.transfer.transport.nixl import NixlTransport
from kvspan.transfer.transport.select import select_transport
from support import spans

needs_rdma = pytest.mark.skipif(not nearest_ports(None), reason="no RDMA port is active")
MAX_PACKET_BYTES = 4096


def packets_sent():
    """Count over all RDMA ports. Soft-RoCE has the first counter, and hardware the second."""
    names = "hw_counters/sent_pkts", "counters/port_xmit_packets"
    files = [file for name in names for file in SYSFS.glob(f"class/infiniband/*/ports/*/{name}")]
    return sum(int(file.read_text()) for file in files)


class TransportReader(spans.DirectReader):
    """A DirectReader that reads through the ranks' real transports."""

    async def fetch(self, chunk, rank_chunks, buffer, executor):
        commands = [self._build_fetch(rank_chunk, buffer.offset) for rank_chunk in rank_chunks]
        async with self._lock:
            await self._gather(chunk)
            buffer.attach_job(executor.execute_transfer(commands))
            await buffer.wait_for_job()

    def _build_fetch(self, rank_chunk, offset):
        reads = []
        for segment in rank_chunk.segments:
            endpoint = self.sender.stagings[segment.sender_rank].transport.endpoint
            read = ReadRange(segment.remote_offset, offset + segment.local_offset, segment.size)
            reads.append((endpoint, [read]))
        return Fetch(rank_chunk, offset, reads)


def move_span(transport_factory):
    """Move a hybrid span from one rank to two. Return its bytes, packets sent, and fabrics."""
    length = 200
    caches = (
        (spans.attention(4, 24),),
        (spans.attention(4, 24, reach="sliding", extent=64),),
        (spans.recurrent(4, 8),),
    )
    sender = spans.FakeWorker(caches, length, kernels="torch")
    receiver = spans.FakeWorker(caches, length, ParallelConfig(len(caches), tp=2), kernels="torch")
    values = spans.random_values(caches, length)
    sender.write(lambda key, dtype: [values[key]])
    stagings = sender.stagings + receiver.stagings
    try:
        for staging in stagings:
            staging.transport = transport_factory(staging.memory)
        before = packets_sent()
        moved = spans.deliver(TransportReader(sender, receiver, 1 << 17), receiver)
        packets = packets_sent() - before
        fabrics = {staging.transport.fabric for staging in receiver.stagings}
    finally:
        for staging in stagings:
            staging.close()
    arrived = receiver.dump_pages()
    receiver.wipe_pages()
    receiver.write(lambda key, dtype: [values[key]])
    assert torch.equal(arrived, receiver.dump_pages())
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
    assert (fabrics == {"rdma"}) == (packets >= size / MAX_PACKET_BYTES > 40)


def test_a_span_that_goes_by_tcp_says_so(monkeypatch):
    """Beside an RDMA port, this is the control for the test above."""
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.setenv("UCX_TLS", "tcp")
    network = NetworkConfig("lo", tuple(port.name for port in nearest_ports(None)))
    size, packets, fabrics = move_span(lambda memory: NixlTransport(memory, network))
    print(f"{size:,} bytes in {packets:,} packets by {fabrics}")
    assert fabrics == {"tcp"}
