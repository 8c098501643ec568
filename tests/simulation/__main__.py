"""Runs one seed and prints its log, or a range of seeds and prints their totals."""

import argparse
import sys
import traceback
from collections import Counter

from .scenario import SimulationFailure, simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    parser.add_argument("seed", type=int, help="the first seed")
    parser.add_argument("--count", type=int, default=1, help="how many seeds to run")
    arguments = parser.parse_args()
    totals = Counter()
    failed = []
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        try:
            world = simulate(seed)
        except SimulationFailure:
            traceback.print_exc()
            failed.append(seed)
            continue
        totals.update(world.counts)
        totals["checksum"] ^= world.network.checksum
        if arguments.count == 1:
            print(*world.journal.lines, sep="\n")
    print(", ".join(f"{name}: {count:,}" for name, count in sorted(totals.items())))
    print(f"failed seeds: {failed}" if failed else f"all {arguments.count:,} passed")
    return 1 if failed else 0


sys.exit(main())
