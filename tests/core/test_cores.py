"""Ranks on one host lend one another their cores."""

import subprocess
import sys
import time

from kvspan.core.cores import CoreSharing, create_core_board

NEIGHBOUR = """
import sys
from kvspan.core.cores import Cores
with Cores(sys.argv[1], 8).at_work() as threads:
    print(threads, flush=True)
    input()
"""


def test_a_rank_has_all_the_cores_that_no_other_is_using():
    board = create_core_board()
    cores = CoreSharing(board, 8)

    def share():
        with cores.busy() as threads:
            return threads

    assert share() == 8
    with cores.busy():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        neighbour = subprocess.Popen([sys.executable, "-c", NEIGHBOUR, board], **pipes)
        assert neighbour.stdout.readline() == "4\n"
    assert share() == 4
    neighbour.communicate("\n")
    time.sleep(0.01)
    assert share() == 8
