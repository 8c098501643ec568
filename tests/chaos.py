"""Serve a hybrid model while workers and routers fail in many ways, and judge every answer.

    python tests/chaos.py [--requests 2000] [--seed 0] [--gap 5] [--speculation draft_model]

The run fails unless every answer is complete and agrees with transformers, no page stays in use,
and no surviving process has grown. It takes minutes, so pytest does not run it.
"""

import argparse
import asyncio
import itertools
import queue
import random
import re
import shutil
import string
import sys
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import conftest  # noqa: F401  (keeps Ray on loopback)
import psutil
import torch

import kvspan
from support import patches, zoo
from support.deployed import NO_PROXY_OPENER, Server, wait_until
from support.faults import ADMIN_TOKEN, NUM_REPLICAS, FaultInjector

FAMILY = "qwen3_5_text"
VOCAB_SIZE = 512
CLIENTS = 128  # so many that they do not all end up waiting for one frozen worker
DISCONNECT_FRACTION = 0.05
GRAMMAR_FRACTION = 0.15
LONG_FRACTION = 0.04  # of answers, which are long enough to be running whenever a fault comes
DAMAGE_FRACTION = 0.02  # of transferred chunks
TOLERANCE = 2e-3
JUDGED_TOGETHER = 256
PROGRESS_SECONDS = 10
MAX_GROWTH_MIB = 48
MAX_NEW_FILES = 8
EXPECTED_TOTALS = (
    "answer_resumed",
    "answer_resumed_by_client",
    "kvspan_transfer_failures",
    "vllm:spec_decode_num_accepted_tokens",
)

# What this grammar allows depends on the position, so an answer that moves must keep its state.
GRAMMAR = "([0-9][a-z][A-Z]){100}"
GRAMMAR_CLASSES = (string.digits, string.ascii_lowercase, string.ascii_uppercase)


@dataclass
class Answer:
    number: int
    prompt: list
    constrained: bool
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)


class Judge:
    """Compares answers with transformers, in batches, on a thread of its own."""

    def __init__(self, folder):
        from transformers import AutoTokenizer

        self.answers = queue.SimpleQueue()  # None ends the thread
        self.num_judged = 0
        self.wrong = []
        self._model = zoo._reference(str(folder))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        self._texts = [tokenizer.decode([token]) for token in range(VOCAB_SIZE)]
        self._grammar_masks = [self._build_mask(offset) for offset in range(len(GRAMMAR_CLASSES))]

    def run(self):
        answers = iter(self.answers.get, None)
        while group := list(itertools.islice(answers, JUDGED_TOGETHER)):
            group.sort(key=lambda answer: len(answer.prompt) + len(answer.tokens))
            for start in range(0, len(group), 16):
                self._judge_batch(group[start : start + 16])
            self.num_judged += len(group)

    def _build_mask(self, offset):
        """Return which tokens the grammar allows after `offset` characters, without llguidance."""

        def is_allowed(text):
            classes = itertools.islice(itertools.cycle(GRAMMAR_CLASSES), offset, None)
            return bool(text) and all(map(str.__contains__, classes, text))

        return torch.tensor([is_allowed(text) for text in self._texts])

    @torch.no_grad()
    def _judge_batch(self, answers):
        # The model is causal, so padding on the right changes nothing before it.
        rows = [torch.tensor(answer.prompt + answer.tokens[:-1]) for answer in answers]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        logits = self._model(ids, use_cache=False).logits
        for answer, row, row_logits in zip(answers, rows, logits, strict=True):
            expected = row_logits[len(answer.prompt) - 1 : len(row)].log_softmax(-1)
            self._judge(answer, expected)

    def _judge(self, answer, expected):
        if answer.constrained:
            lengths = [len(self._texts[token]) for token in answer.tokens[:-1]]
            offsets = itertools.accumulate(lengths, initial=0)
            masks = [self._grammar_masks[offset % len(GRAMMAR_CLASSES)] for offset in offsets]
            expected = expected.masked_fill(~torch.stack(masks), -torch.inf)
        chosen = expected[range(len(answer.tokens)), answer.tokens]
        logprob_error = (chosen - torch.tensor(answer.logprobs)).abs()
        errors = torch.maximum(logprob_error, expected.amax(-1) - chosen)
        if not errors.max() <= TOLERANCE:
            self.wrong.append(
                f"wrong: request {answer.number}, token {int(errors.argmax())} after a prompt of "
                f"{len(answer.prompt)}, is off by {float(errors.max()):.3g}"
            )


class Traffic:
    """Sends new prompts, shared system prompts and follow-up turns, to hit and evict the caches."""

    def __init__(self, server, judge, seed):
        self.counts = Counter()
        self.lost = []
        self._address = server.grpc_address
        self._judge = judge
        self._seed = seed
        self._histories = deque([[]], maxlen=20)

    async def run(self, is_done):
        """Keep every client busy until `is_done()`."""

        async def run_client(client):
            while not is_done():
                self.counts["requests"] += 1
                await self._send_request(client, self.counts["requests"])

        async with kvspan.AsyncClient(self._address) as client:
            await asyncio.gather(*(run_client(client) for _ in range(CLIENTS)))

    def _make_prompt(self, rng):
        system_prompt = random.Random(rng.randrange(4)).choices(range(3, 500), k=70)
        prefix = rng.choice([[], system_prompt, rng.choice(self._histories)])
        # Some prompts repeat themselves, which gives n-gram speculation something to propose.
        words = rng.choices(range(3, 500), k=rng.choice([4, 500]))
        return prefix + rng.choices(words, k=rng.randint(1, 80))

    async def _send_request(self, client, number):
        rng = random.Random(f"{self._seed} {number}")
        answer = Answer(number, self._make_prompt(rng), rng.random() < GRAMMAR_FRACTION)
        max_tokens = rng.randint(1, 150 if rng.random() < LONG_FRACTION else 16)
        disconnects = rng.random() < DISCONNECT_FRACTION
        num_wanted = rng.randrange(max_tokens) if disconnects else max_tokens
        self.counts["disconnects"] += disconnects
        self.counts["grammars"] += answer.constrained
        options = {"regex": GRAMMAR} if answer.constrained else {"ignore_eos": True}
        options |= {"max_tokens": max_tokens, "temperature": 0, "logprobs": 0, "timeout": 300}
        try:
            async with client.generate(answer.prompt, **options) as stream:
                while not (disconnects and len(answer.tokens) >= num_wanted):
                    reply = await anext(stream, None)
                    if reply is None:
                        assert len(answer.tokens) == max_tokens, f"{len(answer.tokens)} tokens"
                        break
                    answer.tokens += reply.token_ids
                    answer.logprobs += [entry.logprob for entry in reply.logprobs]
        except Exception as error:
            self.lost.append(f"lost: request {number}: {error!r}")
        if answer.tokens:
            self._histories.append((answer.prompt + answer.tokens)[:170])
            self._judge.answers.put(answer)


def wait_until_idle(server):
    """Wait until all workers are ready, and have no requests and no pages in use."""

    def is_idle(worker):
        busy = worker["pages_in_use"] or worker["running"] or worker["waiting"]
        return worker["state"] == "ready" and not busy

    try:
        wait_until(lambda: sum(map(is_idle, server.workers().values())) == 2 * NUM_REPLICAS)
    except AssertionError:
        raise AssertionError(f"the workers do not settle: {server.workers()}") from None


def measure_processes(server):
    """Return the MiB of memory and the number of open files of each process, by (name, pid)."""
    names = {pid: name for name, worker in server.workers().items() for pid in worker["pids"]}
    names[server.process.pid] = "supervisor"
    for process in server.descendants():
        if process.name().startswith("ray::Router"):
            names[process.pid] = "router"
    usage = {}
    for pid, name in names.items():
        process = psutil.Process(pid)
        usage[name, pid] = (process.memory_info().rss >> 20, process.num_fds())
    return usage


def find_leaks(server, early_usage, final_usage):
    problems = []
    for name, pid in sorted(early_usage.keys() & final_usage.keys()):
        memory, files = early_usage[name, pid]
        final_memory, final_files = final_usage[name, pid]
        line = f"{name}: {memory} to {final_memory} MiB, {files} to {final_files} files"
        print(line)
        if final_memory - memory > MAX_GROWTH_MIB or final_files - files > MAX_NEW_FILES:
            problems.append(f"grew: {line}")
    serving = {pid for _, pid in final_usage}
    for process in server.descendants():
        if process.name().startswith("ray::Rank") and process.pid not in serving:
            problems.append(f"left over: a rank with pid {process.pid}")
    return problems


def check_metrics(server):
    """Print the totals of recoveries, transfers and drafts, and name any that never happened."""
    with NO_PROXY_OPENER.open(f"{server.url}/metrics") as reply:
        text = reply.read().decode()
    totals = Counter()
    names = r"kvspan_(?:recover\w*|transfers|transfer_failures)|vllm:spec_decode_num_\w+_tokens"
    for name, labels, value in re.findall(rf"^({names})_total(\S*) (\S+)", text, re.M):
        kind = re.search(r'kind="(\w+)"', labels)
        totals[kind[1] if kind else name] += int(float(value))
    print(format_counts(totals))
    return [f"never exercised: {name}" for name in EXPECTED_TOTALS if not totals[name]]


def format_counts(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def run_chaos(server, judge, faults, options):
    """Return a list of lost requests, failed operations and leaks."""
    traffic = Traffic(server, judge, options.seed)
    start_time = time.monotonic()

    def print_progress():
        print(
            f"{time.monotonic() - start_time:.0f} s: {format_counts(traffic.counts)}; "
            f"{judge.num_judged} judged, {len(judge.wrong)} wrong, {len(traffic.lost)} lost; "
            f"faults: {format_counts(faults.counts)}",
            flush=True,
        )

    async def send_requests(is_done):
        sending = asyncio.create_task(traffic.run(lambda: is_done() or faults.has_failed))
        while not sending.done():
            await asyncio.wait([sending], timeout=PROGRESS_SECONDS)
            print_progress()
        await sending

    async def run_phase(is_done):
        async with faults.injecting():
            await send_requests(is_done)
        await asyncio.to_thread(wait_until_idle, server)
        return measure_processes(server)

    async def run_phases():
        counts = traffic.counts
        early = await run_phase(lambda: counts["requests"] >= options.requests // 4)
        final = await run_phase(lambda: counts["requests"] >= options.requests and faults.has_all)
        return early, final

    early_usage, final_usage = asyncio.run(run_phases())
    return traffic.lost + check_metrics(server) + find_leaks(server, early_usage, final_usage)


@torch.no_grad()
def write_draft_model(folder):
    """Write the model with a little noise, so that some drafts are accepted and some are not."""
    draft = zoo.build(FAMILY, vocab_size=VOCAB_SIZE)
    head = draft.lm_head.weight
    generator = torch.Generator().manual_seed(1)  # 0 would draw the head itself again
    head += 0.25 * head.std() * torch.randn(head.shape, generator=generator)
    draft.save_pretrained(folder)
    return folder


def start_server(folder, model, speculation_method):
    role = {"replicas": NUM_REPLICAS, "cache_size": "16MiB"}
    speculation = {"method": speculation_method}
    if speculation_method == "draft_model":
        speculation["model"] = str(write_draft_model(Path(folder, "draft")))
    return Server(
        folder,
        model,
        router={"replicas": NUM_REPLICAS, "disaggregate": "always", "admin_token": ADMIN_TOKEN},
        environment=patches.patched_environment(
            folder, patches.inject_faults, folder, DAMAGE_FRACTION
        ),
        dtype="float32",
        max_batch_tokens=128,
        prefill=role,
        decode=role | {"pp": 2},
        speculation=speculation,
        cluster={"hang_seconds": 5, "restart_seconds": 12},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--requests", type=int, default=2000, help="more, until each fault has come"
    )
    parser.add_argument("--gap", type=float, default=5, help="the most seconds between faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--speculation", choices=["ngram", "draft_model"], default="draft_model")
    options = parser.parse_args()
    reference = zoo.tiny(FAMILY, tokenizer=True, vocab_size=VOCAB_SIZE)
    judge = Judge(reference)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        model = shutil.copytree(reference, Path(folder, "model"))
        other_model = zoo.tiny(FAMILY, seed=1, vocab_size=VOCAB_SIZE)
        judging = pool.submit(judge.run)
        with start_server(folder, model, options.speculation) as server:
            try:
                faults = FaultInjector(server.ready(), other_model, options.seed, options.gap)
                problems = run_chaos(server, judge, faults, options)
                server.process.terminate()
                assert server.finish() == 0
            except BaseException:
                print(server.output[-8000:])
                raise
            finally:
                judge.answers.put(None)
        judging.result()
    problems += judge.wrong
    print(f"{judge.num_judged} answers judged, {len(problems)} problems", *problems, sep="\n")
    sys.exit(1 if problems else 0)


if __name__ == "__main__":
    main()
