"""The choice of NICs, and what `kvspan doctor` says of a node, on made-up sysfs trees."""

import resource
import socket

import pytest

from kvspan.cluster.doctor.checks import check_memlock, check_nics, check_ports, compare_versions
from kvspan.core.errors import ConfigError
from kvspan.core.settings import RouterSettings, TransferSettings
from kvspan.transfer.transport.fabric import NetworkConfig
from kvspan.transfer.transport.nics import gpu_addresses, interface_of, nearest_ports


class FakeSysfs:
    """A sysfs tree to which a test adds PCI devices."""

    def __init__(self, root):
        self.root = root
        self._num_buses = 0
        (root / "bus/pci/devices").mkdir(parents=True)

    def device(self, parent, numa, vendor, kind):
        self._num_buses += 1
        folder = self.root / "devices" / parent / f"0000:{self._num_buses:02x}:00.0"
        write(folder, {"vendor": vendor, "class": kind, "numa_node": numa})
        (self.root / "bus/pci/devices" / folder.name).symlink_to(folder)
        return folder

    def gpu(self, parent, numa=0):
        return self.device(parent, numa, "0x10de", "0x030200").name

    def nic(self, name, parent, numa=0, rate=400, state="4: ACTIVE"):
        folder = self.root / "class/infiniband" / name
        port = {"state": state, "rate": f"{rate} Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
        write(folder / "ports/1", port)
        if parent:
            (folder / "device").symlink_to(self.device(parent, numa, "0x15b3", "0x020700"))

    def chosen(self, gpu):
        return [port.name.removesuffix(":1") for port in nearest_ports(gpu, self.root)]


def write(folder, files):
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


@pytest.fixture
def sysfs(tmp_path):
    return FakeSysfs(tmp_path)


def test_each_gpu_takes_the_nic_on_its_own_switch(sysfs):
    """As in a DGX H100. The NICs are numbered in another order, and two serve storage."""
    gpus = [sysfs.gpu(f"pci{i}/root/switch/down0", i // 4) for i in range(8)]
    for i in range(8):
        sysfs.nic(f"mlx5_{7 - i}", f"pci{i}/root/switch/down1", i // 4)
    sysfs.nic("mlx5_8", "pci0/other", 0, rate=800)
    sysfs.nic("mlx5_9", "pci9/root", 1)
    sysfs.device("pci0/root/switch/down2", 0, "0x10de", "0x068000")  # an NVSwitch is no GPU
    assert gpu_addresses(sysfs.root) == gpus
    assert [sysfs.chosen(gpu) for gpu in gpus] == [[f"mlx5_{7 - i}"] for i in range(8)]


@pytest.mark.parametrize(
    ("gpus", "nics", "expected"),
    [(2, 2, ["0", "1"]), (4, 2, ["0", "1", "0", "1"]), (2, 4, ["02", "13"]), (2, 1, ["0", "0"])],
)
def test_gpus_behind_one_switch_divide_its_nics(sysfs, gpus, nics, expected):
    sysfs.gpu("pci1/root")
    sysfs.nic("far", "pci1/root")
    addresses = [sysfs.gpu(f"pci0/root/switch/gpu{i}") for i in range(gpus)]
    for i in range(nics):
        sysfs.nic(str(i), f"pci0/root/switch/nic{i}")
    assert ["".join(sysfs.chosen(gpu)) for gpu in addresses] == expected


def test_a_lone_gpu_takes_every_half_of_a_cabled_nic(sysfs):
    """As in a DGX Spark, where no NIC shares a host bridge with the GPU."""
    gpu = sysfs.gpu("pci000f/root", -1)
    for half, bridge in (("a", "pci0000"), ("b", "pci0002")):
        sysfs.nic(f"{half}0", f"{bridge}/root", -1, rate=200)
        sysfs.nic(f"{half}1", f"{bridge}/root", -1, rate=40, state="1: DOWN")
    assert sysfs.chosen(gpu) == ["a0", "b0"]


def test_with_its_own_nic_down_a_gpu_takes_the_fastest_on_its_socket(sysfs):
    gpu = sysfs.gpu("pci0/root/switch/down0", 1)
    sysfs.nic("own", "pci0/root/switch/down1", 1, state="2: INIT")
    sysfs.nic("across", "pci1/root", 0, rate=800)
    sysfs.nic("slow", "pci2/root", 1, rate=2.5)
    sysfs.nic("fast", "pci3/root", 1)
    assert sysfs.chosen(gpu) == ["fast"]


def test_without_a_place_in_the_pci_tree_every_active_port_will_do(sysfs):
    assert sysfs.chosen(None) == []
    gpu = sysfs.gpu("pci0/root")
    assert sysfs.chosen(gpu) == []
    sysfs.nic("rxe0", None)
    assert sysfs.chosen(gpu) == ["rxe0"]
    sysfs.nic("mlx5_0", "pci0/root")
    (sysfs.root / "class/infiniband/mlx5_0/ports/1/rate").unlink()
    assert sysfs.chosen(gpu) == ["mlx5_0"]
    assert sysfs.chosen(None) == sysfs.chosen("0000:ff:00.0") == ["mlx5_0", "rxe0"]


@pytest.mark.parametrize(
    ("chosen", "required", "devices"),
    [
        ("", False, ["mlx5_0:1", "eth3"]),
        ("", True, ["mlx5_0:1"]),
        ("mlx5_4:1,eth0", False, ["mlx5_4:1", "eth0"]),
        ("mlx5_4:1,eth0", True, ["mlx5_4:1"]),
        ("all", True, ["mlx5_0:1"]),
        ("^mlx5_4:1,eth0", True, ["mlx5_0:1"]),
        ("^mlx5_0:1", True, []),
    ],
)
def test_the_users_devices_win_but_never_bring_tcp_back(monkeypatch, chosen, required, devices):
    monkeypatch.setenv("UCX_NET_DEVICES", chosen)
    assert NetworkConfig("eth3", ("mlx5_0:1",), required).devices == devices


def test_tcp_keeps_to_the_interface_of_the_nodes_address():
    assert interface_of("127.0.0.1") == interface_of("::1") == "lo"
    with pytest.raises(ConfigError, match="no network interface of this node has the address"):
        interface_of("0.0.0.0")
    with pytest.raises(ConfigError, match="IP address"):
        interface_of("node-1")


def test_the_doctor_says_what_a_node_lacks(sysfs, monkeypatch):
    def nics(alone=False, **settings):
        findings = check_nics(TransferSettings(**settings), alone, sysfs.root)
        return [f"{finding.level} {finding.text}" for finding in findings]

    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20, 8 << 20))
    gpu = sysfs.gpu("pci0/root")
    assert nics(alone=True) == ["ok no RDMA device; one node needs none"]
    assert nics() == ["warn no RDMA device: spans go between nodes by TCP"]
    sysfs.nic("a", "pci0/root", state="1: DOWN")
    assert nics(require_rdma=True)[0].startswith("fail every RDMA port is down (a:1)")
    assert check_memlock(TransferSettings(), sysfs.root).level == "ok"
    sysfs.nic("b", "pci1/root")
    assert nics() == [
        "ok a:1: down, not used",
        "ok b:1: InfiniBand, 400 Gb/s",
        f"ok GPU {gpu} uses b:1",
    ]
    assert "ulimit -l unlimited" in check_memlock(TransferSettings(), sysfs.root).text

    first = {"kvspan": "1", "nixl": "1"}
    levels = [
        compare_versions(first | v, first, "a").level for v in ({}, {"x": "2"}, {"kvspan": "2"})
    ]
    assert levels == ["ok", "warn", "fail"]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        http, grpc = check_ports(RouterSettings(http_port=taken.getsockname()[1], grpc_port=0))
    assert (http.level, grpc.level) == ("fail", "ok") and "already in use" in http.text
