"""`kvspan` as a user runs it: a command, in a folder of its own, on a real Ray."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import openai
import psutil
import zoo

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, seconds=240):
    """The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


class Command:
    def __init__(self, folder, *arguments, **environment):
        self.log = Path(folder, "output.txt")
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


class Server(Command):
    def __init__(self, folder, model, router=None, **settings):
        router = {"http_port": 0, "grpc_port": 0} | (router or {})
        settings |= {"model": str(model), "max_model_len": 2048, "router": router}
        Path(folder, "cluster.yaml").write_text(json.dumps(settings))
        super().__init__(folder, "serve", "cluster.yaml")
        self.model = str(model)

    def ready(self):
        def addresses():
            assert self.process.poll() is None, self.output
            return re.search(r"at (http://\S+)/v1, gRPC at (\S+)", self.output)

        self.url, self.grpc_address = wait_until(addresses).groups()
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        return self

    def workers(self):
        with DIRECT.open(f"{self.url}/status") as reply:
            return {f"{w['role']}-{w['replica']}": w for w in json.load(reply)["workers"]}

    def check(self, prompt, count=8, reference=None):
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
        zoo.judge(reference or self.model, prompt, choice.token_ids, choice.logprobs.token_logprobs)
