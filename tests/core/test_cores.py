"""Busy ranks on one host divide its cores among themselves."""

import subprocess
import sys
import time

from kvspan.core.cores import CoreSharing, create_core_board

NEIGHBOUR = """
import sys
from kvspan.core.cores import CoreSharing
with CoreSharing(sys.argv[1], 8).busy() as threads:
    print(threads, flush=True)
    input()
"""


def test_a_rank_has_all_the_cores_that_no_other_is_using():
    board = create_core_board()
    cores = CoreSharing(board, 8)

    def count_threads():
        with cores.busy() as threads:
            return threads

    assert count_threads() == 8
    with cores.busy():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        neighbour = subprocess.Popen([sys.executable, "-c", NEIGHBOUR, board], **pipes)
        assert neighbour.stdout.readline() == "4\n"
    assert count_threads() == 4
    neighbour.communicate("\n")
    time.sleep(0.01)
    assert count_threads() == 8
