import os
import sys

# Ray must stay on loopback, whichever test starts it. See cluster/runtime/offline.py.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "disabled"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["UCX_NET_DEVICES"] = "lo"
# torch's threads spin while they wait for one another, which is ruinous on busy cores.
os.environ["OMP_NUM_THREADS"] = "1"
# transformers would spend seconds on importing fla, whose kernels need a GPU.
if not os.path.exists("/dev/nvidiactl"):
    sys.modules["fla"] = None

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

LONGEST = ["two_nodes", "kernels_triton_targets", "cluster", "mps", "doctor"]


def pytest_collection_modifyitems(items):
    """The longest files go first, so that parallel processes end together."""
    place = {f"test_{name}": index for index, name in enumerate(LONGEST)}
    items.sort(key=lambda item: place.get(item.path.stem, len(place)))
