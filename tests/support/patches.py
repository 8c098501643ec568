"""Patches that every process of a deployment applies to itself, so that kvspan needs no hooks."""

import contextlib
import importlib.machinery
import os
import random
import sys
import threading
from pathlib import Path

from support import SUPPORT


def patched_environment(folder, patch, *arguments):
    """Return environment variables with which each Python process first calls `patch`."""
    Path(folder, "sitecustomize.py").write_text(
        f"import sys\nsys.path.append({str(SUPPORT.parent)!r})\n"
        f"from support import patches\npatches.{patch.__name__}(*{arguments!r})\n"
    )
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


class AfterImport:
    """A decorator that calls a function with the named module, once that has been imported."""

    def __init__(self, name):
        self._name = name

    def __call__(self, patch):
        self._patch = patch
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path, target=None):
        if name != self._name:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def exec_module(module):
            load(module)
            self._patch(module)

        spec.loader.exec_module = exec_module
        return spec


def pretend_gpu(spare_bytes):
    """Let ranks on the CPU pass for ranks on GPUs that have this much room for caches."""

    @AfterImport("kvspan.cluster.runtime.nodes")
    def _(module):
        module.kernels_use_gpus = lambda: True

    @AfterImport("kvspan.kernels.select")
    def _(module):
        module._check_gpu = lambda: None

    @AfterImport("kvspan.engine.executor.memory")
    def _(module):
        module._measure_room = lambda _, ranks_per_gpu: spare_bytes // ranks_per_gpu


def inject_faults(folder, damage_fraction):
    """Damage some transferred chunks, and hang a rank's step once `folder/hang-PID` exists."""

    @AfterImport("kvspan.core.aio")
    def _(module):
        module._MAX_DELAY_SECONDS = 2  # or a worker that is harmed often would hardly ever be up

    @AfterImport("kvspan.engine.scheduler.speculator")
    def _(module):
        count_useful = module.Speculator.count_useful_drafts

        def count_drafts(self, request, batch_size):
            """Let a third of the requests speculate, although it never pays on a tiny model."""
            num_useful = count_useful(self, request, batch_size)
            return 3 if request.spec.grade and request.id % 3 == 0 else num_useful

        module.Speculator.count_useful_drafts = count_drafts

    @AfterImport("kvspan.transfer.staging.executor")
    def _(module):
        verify = module.Staging._verify

        def damage_and_verify(self, command):
            segments = command.rank_chunk.segments
            if segments and random.random() < damage_fraction:
                segment = random.choice(segments)
                start = command.offset + segment.local_offset
                self.memory[start + random.randrange(segment.size)] ^= 0x40
            return verify(self, command)

        module.Staging._verify = damage_and_verify

    @AfterImport("kvspan.engine.executor.runner")
    def _(module):
        run = module.ModelRunner.run
        trigger = os.path.join(folder, f"hang-{os.getpid()}")

        def hang_or_run(self, *arguments):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(trigger)  # which tells the test that the step hangs
                threading.Event().wait()
            return run(self, *arguments)

        module.ModelRunner.run = hang_or_run
