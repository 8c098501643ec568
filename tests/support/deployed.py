"""Runs the `kvspan` command as a user would: in a subprocess, in its own folder, on a real Ray."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

import openai
import psutil

from support import zoo
from support.workers import tokens

NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SEEDS = itertools.count(1000)


def wait_until(condition, seconds=240):
    """Poll until `condition` returns a true value, and return it. The limit only catches hangs."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


class Command:
    """A running `kvspan` command. Leaving the `with` block kills it and its descendants."""

    def __init__(self, folder, *arguments, **environment):
        self.folder = folder
        self.log = Path(folder, "output.txt")
        # Without this file a Ray head queries cloud metadata. It backs up kvspan's own guard.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        environment |= {"HOME": str(folder), "XDG_CACHE_HOME": cache}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "kvspan", *map(str, arguments)],
                cwd=folder,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.seen_processes = set()

    @property
    def output(self):
        return self.log.read_text()

    def wait_for_output(self, pattern):
        """Wait until the output matches the pattern, and return the match."""

        def search():
            running = self.process.poll() is None
            match = re.search(pattern, self.output)
            assert match or running, self.output
            return match

        return wait_until(search)

    def descendants(self):
        """Return the command's live descendants, and remember them.

        An orphan is included only if an earlier call saw it, so call this before ending a parent.
        """
        with contextlib.suppress(psutil.Error):
            self.seen_processes.update(psutil.Process(self.process.pid).children(recursive=True))
        living = []
        for process in self.seen_processes:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living

    def finish(self):
        """Wait for the command to exit, check that it left no process, and return its status."""

        def ended():
            self.descendants()  # record them before they lose their parent
            return self.process.poll() is not None

        wait_until(ended)
        assert not self.descendants(), self.output
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.descendants(), self.process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


class Api:
    """A client of a deployment's HTTP API, which checks answers against transformers."""

    def connect(self, url, model, reference=None):
        self.url = url
        self.model = str(model)
        self.reference = str(reference or model)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        return self

    def healthy(self):
        with contextlib.suppress(OSError), NO_PROXY_OPENER.open(f"{self.url}/health", timeout=5):
            return True
        return False

    def status(self):
        url = f"{self.url}/status"
        # A router may be killed as it answers, and another then answers in its place.
        with contextlib.suppress(OSError, HTTPException), NO_PROXY_OPENER.open(url) as reply:
            return json.load(reply)
        time.sleep(0.5)
        with NO_PROXY_OPENER.open(url) as reply:
            return json.load(reply)

    def workers(self):
        workers = self.status()["workers"]
        return {f"{worker['role']}-{worker['replica']}": worker for worker in workers}

    def states(self):
        return {name: worker["state"] for name, worker in self.workers().items()}

    def generate(self, prompt, num_tokens=8):
        extra = {"ignore_eos": True, "return_token_ids": True}
        (choice,) = self.openai.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=num_tokens,
            temperature=0,
            logprobs=0,
            extra_body=extra,
        ).choices
        assert len(choice.token_ids) == num_tokens
        return prompt, choice.token_ids, choice.logprobs.token_logprobs

    def check(self, prompt, num_tokens=8):
        zoo.judge(self.reference, *self.generate(prompt, num_tokens))

    @contextlib.contextmanager
    def under_load(self, clients=4, num_tokens=200):
        """Send requests throughout the block, and then check that every answer was correct."""
        stop = threading.Event()

        def run_client():
            answers = []
            while not stop.is_set():
                answers.append(self.generate(tokens(150, next(_SEEDS)), num_tokens))
                stop.wait(0.2)  # limits the number of answers, since each one has to be checked
            return answers

        with ThreadPoolExecutor(clients) as pool:
            futures = [pool.submit(run_client) for _ in range(clients)]
            try:
                yield
            finally:
                stop.set()
        for future in futures:
            assert future.result()
            for answer in future.result():
                zoo.judge(self.reference, *answer)


def write_settings(folder, model, router=None, **settings):
    router = {"http_port": 0, "grpc_port": 0, "disaggregate": "always"} | (router or {})
    settings = {"model": str(model), "max_model_len": 2048, "router": router} | settings
    Path(folder, "cluster.yaml").write_text(json.dumps(settings))
    return Path(folder, "cluster.yaml")


class Server(Command, Api):
    """A running `kvspan serve`, or a launcher. Call `ready` before sending requests."""

    def __init__(self, folder, model, router=None, command=("serve",), environment=(), **settings):
        file = write_settings(folder, model, router, **settings)
        super().__init__(folder, *command, file, **dict(environment))
        self.model = model

    def ready(self, reference=None):
        url, self.grpc_address = self.wait_for_output(r"at (http://\S+)/v1, gRPC at (\S+)").groups()
        return self.connect(url, self.model, reference)
