"""The choice of NICs, and what `kvspan doctor` says of a node, on made-up sysfs trees."""

import resource
import socket

import pytest

from kvspan.cluster.doctor.checks import check_memlock, check_nics, check_ports, compare_versions
from kvspan.core.errors import ConfigError
from kvspan.core.settings import RouterSettings, TransferSettings
from kvspan.transfer.transport.fabric import NetworkConfig
from kvspan.transfer.transport.nics import gpu_addresses, interface_of, nearest_ports


class Tree:
    def __init__(self, root):
        self.root, self._buses = root, 0
        (root / "bus/pci/devices").mkdir(parents=True)

    def device(self, under, numa, vendor, kind):
        self._buses += 1
        folder = self.root / "devices" / under / f"0000:{self._buses:02x}:00.0"
        write(folder, {"vendor": vendor, "class": kind, "numa_node": numa})
        (self.root / "bus/pci/devices" / folder.name).symlink_to(folder)
        return folder

    def gpu(self, under, numa=0):
        return self.device(under, numa, "0x10de", "0x030200").name

    def nic(self, name, under, numa=0, rate=400, state="4: ACTIVE"):
        folder = self.root / "class/infiniband" / name
        port = {"state": state, "rate": f"{rate} Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
        write(folder / "ports/1", port)
        if under:
            (folder / "device").symlink_to(self.device(under, numa, "0x15b3", "0x020700"))

    def chosen(self, gpu):
        return [port.name.removesuffix(":1") for port in nearest_ports(gpu, self.root)]


def write(folder, files):
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def test_each_gpu_takes_the_nic_on_its_own_switch(tree):
    """As in a DGX H100. The NICs are numbered in another order, and two serve storage."""
    gpus = [tree.gpu(f"pci{i}/root/switch/down0", i // 4) for i in range(8)]
    for i in range(8):
        tree.nic(f"mlx5_{7 - i}", f"pci{i}/root/switch/down1", i // 4)
    tree.nic("mlx5_8", "pci0/other", 0, rate=800)
    tree.nic("mlx5_9", "pci9/root", 1)
    tree.device("pci0/root/switch/down2", 0, "0x10de", "0x068000")  # an NVSwitch is no GPU
    assert gpu_addresses(tree.root) == gpus
    assert [tree.chosen(gpu) for gpu in gpus] == [[f"mlx5_{7 - i}"] for i in range(8)]


@pytest.mark.parametrize(
    ("gpus", "nics", "expected"),
    [(2, 2, ["0", "1"]), (4, 2, ["0", "1", "0", "1"]), (2, 4, ["02", "13"]), (2, 1, ["0", "0"])],
)
def test_gpus_behind_one_switch_deal_its_nics_out(tree, gpus, nics, expected):
    tree.gpu("pci1/root")
    tree.nic("far", "pci1/root")
    addresses = [tree.gpu(f"pci0/root/switch/gpu{i}") for i in range(gpus)]
    for i in range(nics):
        tree.nic(str(i), f"pci0/root/switch/nic{i}")
    assert ["".join(tree.chosen(gpu)) for gpu in addresses] == expected


def test_a_lone_gpu_takes_every_half_of_a_cabled_nic(tree):
    """As in a DGX Spark, where no NIC shares a host bridge with the GPU."""
    gpu = tree.gpu("pci000f/root", -1)
    for half, bridge in (("a", "pci0000"), ("b", "pci0002")):
        tree.nic(f"{half}0", f"{bridge}/root", -1, rate=200)
        tree.nic(f"{half}1", f"{bridge}/root", -1, rate=40, state="1: DOWN")
    assert tree.chosen(gpu) == ["a0", "b0"]


def test_with_its_own_nic_down_a_gpu_takes_the_fastest_on_its_socket(tree):
    gpu = tree.gpu("pci0/root/switch/down0", 1)
    tree.nic("own", "pci0/root/switch/down1", 1, state="2: INIT")
    tree.nic("across", "pci1/root", 0, rate=800)
    tree.nic("slow", "pci2/root", 1, rate=2.5)
    tree.nic("fast", "pci3/root", 1)
    assert tree.chosen(gpu) == ["fast"]


def test_without_a_place_in_the_tree_every_active_port_will_do(tree):
    assert tree.chosen(None) == []
    gpu = tree.gpu("pci0/root")
    assert tree.chosen(gpu) == []
    tree.nic("rxe0", None)
    assert tree.chosen(gpu) == ["rxe0"]
    tree.nic("mlx5_0", "pci0/root")
    (tree.root / "class/infiniband/mlx5_0/ports/1/rate").unlink()
    assert tree.chosen(gpu) == ["mlx5_0"]
    assert tree.chosen(None) == tree.chosen("0000:ff:00.0") == ["mlx5_0", "rxe0"]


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


def test_the_doctor_says_what_a_node_lacks(tree, monkeypatch):
    def nics(alone=False, **settings):
        found = check_nics(TransferSettings(**settings), alone, tree.root)
        return [f"{finding.level} {finding.text}" for finding in found]

    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20, 8 << 20))
    gpu = tree.gpu("pci0/root")
    assert nics(alone=True) == ["ok no RDMA device; one node needs none"]
    assert nics() == ["warn no RDMA device: spans go between nodes by TCP"]
    tree.nic("a", "pci0/root", state="1: DOWN")
    assert nics(require_rdma=True)[0].startswith("fail every RDMA port is down (a:1)")
    assert check_memlock(TransferSettings(), tree.root).level == "ok"
    tree.nic("b", "pci1/root")
    assert nics() == [
        "ok a:1: down, not used",
        "ok b:1: InfiniBand, 400 Gb/s",
        f"ok GPU {gpu} uses b:1",
    ]
    assert "ulimit -l unlimited" in check_memlock(TransferSettings(), tree.root).text

    first = {"kvspan": "1", "nixl": "1"}
    levels = [
        compare_versions(first | v, first, "a").level for v in ({}, {"x": "2"}, {"kvspan": "2"})
    ]
    assert levels == ["ok", "warn", "fail"]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        http, grpc = check_ports(RouterSettings(http_port=taken.getsockname()[1], grpc_port=0))
    assert (http.level, grpc.level) == ("fail", "ok") and "already in use" in http.text
