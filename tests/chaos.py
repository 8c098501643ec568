"""Serve a hybrid model while workers are killed, frozen and drained, and spans are damaged.

    python tests/chaos.py [--requests 2000] [--seed 0]

It fails unless every answer is whole and transformers agrees with it, no page stays in use, and
the processes that lived throughout have not grown. It takes minutes, so pytest does not run it.
"""

import argparse
import contextlib
import itertools
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import conftest  # noqa: F401  (keeps Ray on loopback)
import psutil

import kvspan
from support import zoo
from support.deployed import DIRECT, Server, wait_until

CLIENTS = 12
HANG_UP_SHARE = 0.05
MAX_GROWTH_MIB, MAX_NEW_FILES = 48, 8
ROLE = {"replicas": 2, "cache_size": "16MiB"}

# Loaded by every process of the deployment, so that the product needs no hook for this.
DAMAGE = """
import importlib.machinery, random, sys

class Damage:
    def find_spec(self, name, path, target=None):
        if name != "kvspan.transfer.staging.executor":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def exec_module(module):
            load(module)
            verify = module.Staging._verify

            def damaged(self, order):
                if order.load.parcels and random.random() < 0.02:
                    parcel = random.choice(order.load.parcels)
                    self.memory[order.offset + parcel.local + random.randrange(parcel.size)] ^= 0x40
                return verify(self, order)

            module.Staging._verify = damaged

        spec.loader.exec_module = exec_module
        return spec

sys.meta_path.insert(0, Damage())
"""


class Traffic:
    """Fresh prompts, shared system prompts and later turns, so that caches are hit and evicted."""

    def __init__(self, server, seed):
        self.client, self.seed = kvspan.Client(server.grpc_address), seed
        self.answers, self.lost, self.hang_ups = [], [], []

    def run(self, numbers):
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(self._ask, numbers))

    def _prompt(self, rng):
        system = random.Random(rng.randrange(4)).choices(range(3, 500), k=100)
        earlier = rng.choice(self.answers[-20:] or [([], [], [])])
        opening = rng.choice([[], system, (earlier[0] + earlier[1])[:400]])
        return opening + rng.choices(range(3, 500), k=rng.randint(1, 200))

    def _ask(self, number):
        rng = random.Random(f"{self.seed} {number}")
        prompt, count = self._prompt(rng), rng.randint(1, 200)
        patience = rng.randrange(count) if rng.random() < HANG_UP_SHARE else None
        options = dict(max_tokens=count, temperature=0, logprobs=0, ignore_eos=True, timeout=300)
        tokens, logprobs = [], []
        try:
            with self.client.generate(prompt, **options) as stream:
                while patience is None or len(tokens) < patience:
                    if (reply := next(stream, None)) is None:
                        break
                    tokens += reply.token_ids
                    logprobs += [entry.logprob for entry in reply.logprobs]
            assert patience is not None or len(tokens) == count, f"{len(tokens)} of {count} tokens"
        except Exception as error:
            self.lost.append(f"request {number}: {error}")
        if patience is not None:
            self.hang_ups.append(number)
        if tokens:
            self.answers.append((prompt, tokens, logprobs))
        if number % 100 == 0:
            print(f"{time.strftime('%X')} request {number}, {len(self.lost)} lost", flush=True)


class Faults:
    """Replica 0 of each role is never killed, so that a leak in it has time to show."""

    def __init__(self, server, seed):
        self.server, self.rng, self.counts = server, random.Random(seed), Counter()
        self._calm = threading.Event()
        self._faults = itertools.cycle([self.kill, self.freeze, self.drain])

    @contextlib.contextmanager
    def raging(self):
        self._calm.clear()
        with ThreadPoolExecutor(1) as pool:
            raging = pool.submit(self._rage)
            try:
                yield
            finally:
                self._calm.set()
            raging.result()

    def _rage(self):
        while not self._calm.wait(self.rng.uniform(0.5, 3)):
            ready = {name: w for name, w in self.server.workers().items() if w["state"] == "ready"}
            fault = next(self._faults)
            names = [name for name in ready if fault != self.kill or ready[name]["replica"]]
            if names and len(ready) > 1:
                name = self.rng.choice(names)
                fault(name, self.rng.choice(ready[name]["pids"]))
                self.counts[fault.__name__] += 1

    def kill(self, name, pid):
        os.kill(pid, signal.SIGKILL)

    def freeze(self, name, pid):
        os.kill(pid, signal.SIGSTOP)
        try:
            self._calm.wait(self.rng.choice([2, 9]))  # unnoticed, or taken out of rotation
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def drain(self, name, pid):
        for command in ("drain", "restore"):
            arguments = [command, name, "--address", self.server.grpc_address]
            subprocess.run([sys.executable, "-m", "kvspan", *arguments], check=True)


def settle(server):
    """Wait until all four workers are ready and hold nothing. Returns each process's size."""

    def idle():
        held = ("pages_in_use", "running", "waiting")
        workers = server.workers().values()
        return [w["state"] for w in workers if not any(map(w.get, held))] == ["ready"] * 4

    try:
        wait_until(idle)
    except AssertionError:
        raise AssertionError(f"the workers do not settle: {server.workers()}") from None
    names = {pid: name for name, worker in server.workers().items() for pid in worker["pids"]}
    names[server.process.pid] = "supervisor"
    port = int(server.grpc_address.rpartition(":")[2])
    for process in server.family():
        if any(c.status == "LISTEN" and c.laddr.port == port for c in process.net_connections()):
            names[process.pid] = "router"
    processes = {(name, pid): psutil.Process(pid) for pid, name in names.items()}
    return {key: (p.memory_info().rss >> 20, p.num_fds()) for key, p in processes.items()}


def storm(server, requests, seed):
    """The answers, and what went wrong apart from them."""
    traffic, faults, sizes = Traffic(server, seed), Faults(server, seed), []
    for numbers in (range(requests // 4), range(requests // 4, requests)):
        with faults.raging():
            traffic.run(numbers)
        sizes.append(settle(server))
    traffic.client.close()
    print(f"{requests} requests, {len(traffic.hang_ups)} hang-ups, faults: {dict(faults.counts)}")
    with DIRECT.open(f"{server.url}/metrics") as reply:
        wanted = r"^kvspan_(?:recover\w*|transfers|transfer_failures)_total.*"
        print(*re.findall(wanted, reply.read().decode(), re.M), sep="\n")
    problems = traffic.lost
    for key in sorted(sizes[0].keys() & sizes[1].keys()):
        (memory, files), (later_memory, later_files) = sizes[0][key], sizes[1][key]
        line = f"{key[0]}: {memory} to {later_memory} MiB, {files} to {later_files} files"
        print(line)
        if later_memory - memory > MAX_GROWTH_MIB or later_files - files > MAX_NEW_FILES:
            problems.append(f"grew: {line}")
    return traffic.answers, problems


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model = zoo.tiny("qwen3_5_text", tokenizer=True, vocab_size=512)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(DAMAGE)
        paths = [folder, *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        settings = dict(dtype="float32", max_batch_tokens=128, prefill=ROLE, decode=ROLE)
        with Server(folder, model, {"disaggregate": "always"}, **settings) as server:
            try:
                answers, problems = storm(server.ready(), options.requests, options.seed)
                server.process.terminate()
                assert server.finish() == 0
            except BaseException:
                print(server.output[-8000:])
                raise
    for answer in answers:
        try:
            zoo.judge(model, *answer)
        except AssertionError as error:
            problems.append(f"wrong: {error}")
    print(f"{len(answers)} answers judged, {len(problems)} problems", *problems, sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
