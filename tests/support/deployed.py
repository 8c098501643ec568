"""`kvspan` as a user runs it: a command, in a folder of its own, on a real Ray."""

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
from pathlib import Path

import openai
import psutil

from support import zoo
from support.workers import tokens

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SEEDS = itertools.count(1000)


def wait_until(condition, seconds=240):
    """The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


class Command:
    def __init__(self, folder, *arguments, **environment):
        self.folder, self.log = folder, Path(folder, "output.txt")
        # Beside the product's own guards: without this file, a Ray head asks for cloud metadata.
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
        self.seen = set()

    @property
    def output(self):
        return self.log.read_text()

    def says(self, pattern):
        def said():
            running = self.process.poll() is None
            found = re.search(pattern, self.output)
            assert found or running, self.output
            return found

        return wait_until(said)

    def family(self):
        """Every living process that descends from the command, orphans included."""
        with contextlib.suppress(psutil.Error):
            self.seen.update(psutil.Process(self.process.pid).children(recursive=True))
        living = []
        for process in self.seen:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living

    def finish(self):
        """Wait for the exit status. No process may outlive the command."""

        def ended():
            self.family()  # to know them before they lose their parent
            return self.process.poll() is not None

        wait_until(ended)
        assert not self.family(), self.output
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.family(), self.process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


class Api:
    """What a client sees of the deployment at `url`."""

    def connect(self, url, model, reference=None):
        self.url, self.model, self.reference = url, str(model), str(reference or model)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        return self

    def healthy(self):
        with contextlib.suppress(OSError), DIRECT.open(f"{self.url}/health", timeout=5):
            return True
        return False

    def workers(self):
        with DIRECT.open(f"{self.url}/status") as reply:
            return {f"{w['role']}-{w['replica']}": w for w in json.load(reply)["workers"]}

    def states(self):
        return {name: worker["state"] for name, worker in self.workers().items()}

    def generate(self, prompt, count=8):
        extra = {"ignore_eos": True, "return_token_ids": True}
        (choice,) = self.openai.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=count,
            temperature=0,
            logprobs=0,
            extra_body=extra,
        ).choices
        assert len(choice.token_ids) == count
        return prompt, choice.token_ids, choice.logprobs.token_logprobs

    def check(self, prompt, count=8):
        zoo.judge(self.reference, *self.generate(prompt, count))

    @contextlib.contextmanager
    def under_load(self, clients=4, count=200):
        """Requests follow one another throughout the block. Each must be answered, and rightly."""
        over = threading.Event()

        def ask():
            answers = []
            while not over.is_set():
                answers.append(self.generate(tokens(150, next(_SEEDS)), count))
                over.wait(0.2)  # every answer has to be judged
            return answers

        with ThreadPoolExecutor(clients) as pool:
            askers = [pool.submit(ask) for _ in range(clients)]
            try:
                yield
            finally:
                over.set()
        for asker in askers:
            assert asker.result()
            for answer in asker.result():
                zoo.judge(self.reference, *answer)


def write_settings(folder, model, router=None, **settings):
    router = {"http_port": 0, "grpc_port": 0, "disaggregate": "always"} | (router or {})
    settings = {"model": str(model), "max_model_len": 2048, "router": router} | settings
    Path(folder, "cluster.yaml").write_text(json.dumps(settings))
    return Path(folder, "cluster.yaml")


class Server(Command, Api):
    def __init__(self, folder, model, router=None, command=("serve",), environment=(), **settings):
        file = write_settings(folder, model, router, **settings)
        super().__init__(folder, *command, file, **dict(environment))
        self.model = model

    def ready(self, reference=None):
        url, self.grpc_address = self.says(r"at (http://\S+)/v1, gRPC at (\S+)").groups()
        return self.connect(url, self.model, reference)
