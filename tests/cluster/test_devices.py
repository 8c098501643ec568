"""How a rank takes its GPU and its network interface, tested with stand-ins for both."""

import os

import pytest

from kvspan.kernels.mesh import choose_nccl_interface


@pytest.mark.parametrize(("given", "expected"), [("", "=lo"), ("^docker,lo", "^docker,lo")])
def test_a_users_nccl_interface_wins(monkeypatch, given, expected):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", given)
    choose_nccl_interface("127.0.0.1")
    assert os.environ["NCCL_SOCKET_IFNAME"] == expected
