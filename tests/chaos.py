"""Serve a hybrid model while workers are killed, frozen and drained, and spans are damaged.

    python tests/chaos.py [--requests 2000] [--seed 0]

The run fails unless every answer is complete and agrees with transformers, no page stays in use,
and no surviving process has grown. It takes minutes, so pytest does not run it.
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
from support.deployed import NO_PROXY_OPENER, Server, wait_until

CLIENTS = 12
DISCONNECT_FRACTION = 0.05
MAX_GROWTH_MIB = 48
MAX_NEW_FILES = 8
ROLE = {"replicas": 2, "cache_size": "16MiB"}

# Flips a bit in 2% of the transferred chunks, just before they are verified. Every process of the
# deployment loads this as sitecustomize.py, so that kvspan needs no hook for it.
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

            def damaged(self, command):
                segments = command.rank_chunk.segments
                if segments and random.random() < 0.02:
                    segment = random.choice(segments)
                    start = command.offset + segment.local_offset
                    self.memory[start + random.randrange(segment.size)] ^= 0x40
                return verify(self, command)

            module.Staging._verify = damaged

        spec.loader.exec_module = exec_module
        return spec

sys.meta_path.insert(0, Damage())
"""


class Traffic:
    """Sends new prompts, shared system prompts and follow-up turns, to hit and evict the caches."""

    def __init__(self, server, seed):
        self.client = kvspan.Client(server.grpc_address)
        self.seed = seed
        self.answers = []  # (prompt, tokens, logprobs)
        self.lost = []
        self.disconnects = []

    def run(self, request_numbers):
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(self._send_request, request_numbers))

    def _make_prompt(self, rng):
        system_prompt = random.Random(rng.randrange(4)).choices(range(3, 500), k=100)
        earlier_prompt, earlier_tokens, _ = rng.choice(self.answers[-20:] or [([], [], [])])
        history = (earlier_prompt + earlier_tokens)[:400]
        prefix = rng.choice([[], system_prompt, history])
        return prefix + rng.choices(range(3, 500), k=rng.randint(1, 200))

    def _send_request(self, number):
        rng = random.Random(f"{self.seed} {number}")
        prompt = self._make_prompt(rng)
        max_tokens = rng.randint(1, 200)
        disconnect_after = None
        if rng.random() < DISCONNECT_FRACTION:
            disconnect_after = rng.randrange(max_tokens)
            self.disconnects.append(number)
        options = dict(temperature=0, logprobs=0, ignore_eos=True, timeout=300)
        tokens = []
        logprobs = []
        try:
            with self.client.generate(prompt, max_tokens=max_tokens, **options) as stream:
                while disconnect_after is None or len(tokens) < disconnect_after:
                    reply = next(stream, None)
                    if reply is None:
                        break
                    tokens += reply.token_ids
                    logprobs += [entry.logprob for entry in reply.logprobs]
            if disconnect_after is None:
                assert len(tokens) == max_tokens, f"{len(tokens)} of {max_tokens} tokens"
        except Exception as error:
            self.lost.append(f"request {number}: {error}")
        if tokens:
            self.answers.append((prompt, tokens, logprobs))
        if number % 100 == 0:
            print(f"{time.strftime('%X')} request {number}, {len(self.lost)} lost", flush=True)


class FaultInjector:
    """Kills, freezes and drains workers in turn.

    Replica 0 of each role is never killed, so that a leak in it has time to show.
    """

    def __init__(self, server, seed):
        self.server = server
        self.rng = random.Random(seed)
        self.counts = Counter()
        self._stop = threading.Event()
        self._faults = itertools.cycle([self.kill, self.freeze, self.drain])

    @contextlib.contextmanager
    def injecting(self):
        self._stop.clear()
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self._inject_until_stopped)
            try:
                yield
            finally:
                self._stop.set()
            future.result()

    def _inject_until_stopped(self):
        while not self._stop.wait(self.rng.uniform(0.5, 3)):
            workers = self.server.workers()
            ready = [name for name, worker in workers.items() if worker["state"] == "ready"]
            fault = next(self._faults)
            targets = ready
            if fault == self.kill:
                targets = [name for name in ready if workers[name]["replica"] != 0]
            if targets and len(ready) > 1:
                name = self.rng.choice(targets)
                fault(name, self.rng.choice(workers[name]["pids"]))
                self.counts[fault.__name__] += 1

    def kill(self, name, pid):
        os.kill(pid, signal.SIGKILL)

    def freeze(self, name, pid):
        os.kill(pid, signal.SIGSTOP)
        try:
            # 2 s goes unnoticed, and 9 s takes the worker out of rotation.
            self._stop.wait(self.rng.choice([2, 9]))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def drain(self, name, pid):
        for command in ("drain", "restore"):
            arguments = [command, name, "--address", self.server.grpc_address]
            subprocess.run([sys.executable, "-m", "kvspan", *arguments], check=True)


def wait_until_idle(server):
    """Wait until all four workers are ready, and have no requests and no pages in use."""

    def is_idle(worker):
        busy = worker["pages_in_use"] or worker["running"] or worker["waiting"]
        return worker["state"] == "ready" and not busy

    try:
        wait_until(lambda: len(list(filter(is_idle, server.workers().values()))) == 4)
    except AssertionError:
        raise AssertionError(f"the workers do not settle: {server.workers()}") from None


def measure_processes(server):
    """Return the MiB of memory and the number of open files of each process, by (name, pid)."""
    names = {pid: name for name, worker in server.workers().items() for pid in worker["pids"]}
    names[server.process.pid] = "supervisor"
    port = int(server.grpc_address.rpartition(":")[2])
    for process in server.descendants():
        for connection in process.net_connections():
            if connection.status == "LISTEN" and connection.laddr.port == port:
                names[process.pid] = "router"
    usage = {}
    for pid, name in names.items():
        process = psutil.Process(pid)
        usage[name, pid] = (process.memory_info().rss >> 20, process.num_fds())
    return usage


def run_chaos(server, num_requests, seed):
    """Return the answers, not yet checked, and a list of lost requests and leaks."""
    traffic = Traffic(server, seed)
    faults = FaultInjector(server, seed)

    def run_phase(request_numbers):
        with faults.injecting():
            traffic.run(request_numbers)
        wait_until_idle(server)
        return measure_processes(server)

    early_usage = run_phase(range(num_requests // 4))
    final_usage = run_phase(range(num_requests // 4, num_requests))
    traffic.client.close()
    print(
        f"{num_requests} requests, {len(traffic.disconnects)} disconnects, "
        f"faults: {dict(faults.counts)}"
    )
    with NO_PROXY_OPENER.open(f"{server.url}/metrics") as reply:
        pattern = r"^kvspan_(?:recover\w*|transfers|transfer_failures)_total.*"
        print(*re.findall(pattern, reply.read().decode(), re.M), sep="\n")

    problems = traffic.lost
    for name, pid in sorted(early_usage.keys() & final_usage.keys()):
        memory, files = early_usage[name, pid]
        final_memory, final_files = final_usage[name, pid]
        line = f"{name}: {memory} to {final_memory} MiB, {files} to {final_files} files"
        print(line)
        if final_memory - memory > MAX_GROWTH_MIB or final_files - files > MAX_NEW_FILES:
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
                answers, problems = run_chaos(server.ready(), options.requests, options.seed)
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
    sys.exit(1 if problems else 0)


if __name__ == "__main__":
    main()
