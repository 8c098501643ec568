"""Send every input at its limit, and measure how long it stalls the router's and a worker's loop.

    python tests/stalls.py [--only REGEX] [--max-ms 500]

A stall is the processor time that a process spends between two turns of its event loop. That
includes a thread which holds the GIL, and does not grow much when the machine is loaded. The run
prints the table in docs/security.md. It takes minutes, so pytest does not run it.
"""

import argparse
import base64
import contextlib
import http.client
import json
import os
import re
import struct
import sys
import tempfile
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import conftest  # noqa: F401  (keeps Ray on loopback)
import grpc
import PIL.Image

from kvspan.core import options
from kvspan.core.settings import ImageSettings
from kvspan.proto import router_pb2 as pb
from kvspan.router.http.json_input import MAX_FRACTIONS, MAX_TOKEN_IDS, MAX_VALUES
from kvspan.router.intake.processor import MAX_REQUEST_BYTES, MAX_TOKENIZED_LENGTH
from kvspan.router.rpc.receive import MAX_FIELDS
from support import vision, zoo
from support.deployed import Server, wait_until
from support.wire_format import field

CONTEXT = 131072
BODY = MAX_REQUEST_BYTES - 1024
VALUES = MAX_VALUES - 100
SCHEMA = options.MAX_STRUCTURED_OUTPUT_LENGTH - 100
IMAGES = ImageSettings()
IMAGE_SIDE = 1440  # so many of these make nearly the most tokens that one request may have
HELLO = [{"role": "user", "content": "Hello"}]
KVSPAN = "/kvspan.v1.Router/Generate"
VLLM = "/vllm.grpc.engine.VllmEngine/Generate"

# Keeps each event loop's longest stall in a file, which the script resets. Every process of the
# deployment loads this as sitecustomize.py, so that kvspan needs no hook for it.
PROBE = """
import mmap, os, struct, threading, time

start = threading.Thread.start

def start_with_probe(thread):
    if thread.name == "kvspan-loop":
        loop = thread._target.__self__
        with open(os.path.join(os.path.dirname(__file__), f"stall-{os.getpid()}"), "w+b") as file:
            file.truncate(8)
            longest = mmap.mmap(file.fileno(), 8)

        def tick(last):
            now = time.process_time()
            if now - last > struct.unpack("d", longest)[0]:
                longest[:] = struct.pack("d", now - last)
            loop.call_later(0.005, tick, now)

        loop.call_soon(tick, time.process_time())
    start(thread)

threading.Thread.start = start_with_probe
"""


class Sender:
    """Sends one request, reads its whole reply, and returns the reply's status."""

    def __init__(self, server):
        self.server = server

    def post(self, path, body, seconds=300, **headers):
        """A request that is still running after `seconds` is abandoned."""
        address = self.server.url.removeprefix("http://")
        data = json.dumps(body, separators=(",", ":")) if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection(address, timeout=seconds)) as connection:
            connection.request("POST", path, data, headers)
            try:
                reply = connection.getresponse()
            except TimeoutError:
                return "abandoned"
            while reply.read(1 << 20):
                pass
            return reply.status

    def complete(self, seconds=300, **body):
        return self.post("/v1/completions", {"prompt": "Hi", "max_tokens": 4} | body, seconds)

    def chat(self, **body):
        return self.post("/v1/chat/completions", {"messages": HELLO, "max_tokens": 4} | body)

    def respond(self, **body):
        return self.post("/v1/responses", {"input": "Hi", "max_output_tokens": 4} | body)

    def message(self, path="/v1/messages", **body):
        return self.post(path, {"messages": HELLO, "max_tokens": 4} | body)

    def show(self, files, seconds=300, **body):
        urls = ["data:;base64," + base64.b64encode(file).decode() for file in files]
        content = [{"type": "image_url", "image_url": url} for url in urls]
        body |= {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return self.post("/v1/chat/completions", body, seconds)

    def constrain(self, n=1, max_tokens=4, **constraint):
        return self.complete(structured_outputs=constraint, n=n, max_tokens=max_tokens, seed=1)

    def call(self, method, data):
        unlimited = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(self.server.grpc_address, unlimited) as channel:
            try:
                list(channel.unary_stream(method)(data, timeout=300))
            except grpc.RpcError as error:
                return error.code().name
        return "OK"


def junk(item, count):
    return b'{"prompt":[%b]}' % b",".join([item] * count)


def tools(count, num_properties, **more):
    properties = {f"p{index}": {"type": "string"} for index in range(num_properties)}
    function = {"parameters": {"type": "object", "properties": properties}} | more
    return [{"type": "function", "function": function | {"name": f"f{i}"}} for i in range(count)]


def earlier_call(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps(arguments)}}
    return [*HELLO, {"role": "assistant", "tool_calls": [call]}]


def words(num_chars):
    return [f"w{index:06}" for index in range(num_chars // 11)]


def at_once(count, send):
    with ThreadPoolExecutor(count) as pool:
        return " and ".join(sorted(set(map(str, pool.map(lambda _: send(), range(count))))))


def body_cases(send):
    path = "/v1/completions"
    keys = {f"key{index}": "" for index in range(VALUES // 2)}
    tiny_chunks = b"1\r\n \r\n" * (1 << 18) + b"0\r\n\r\n"
    chunked = {"Transfer-Encoding": "chunked"}
    return {
        "A body of 64 MiB": lambda: send.post(path, b" " * (64 << 20), Connection="close"),
        "32 MiB of `[],`": lambda: send.post(path, junk(b"[]", BODY // 3)),
        "32 MiB of `1,`": lambda: send.post(path, junk(b"1", BODY // 2)),
        "32 MiB of 4,000-digit numbers": lambda: send.post(path, junk(b"1" * 4000, BODY // 4001)),
        "32 MiB of text, with an emoji": lambda: send.complete(prompt="a " * (BODY // 2) + "🦜"),
        "16 such bodies at once": lambda: at_once(
            16, lambda: send.complete(prompt="a " * (BODY // 2))
        ),
        "A body in 2^18 chunks of one byte": lambda: send.post(path, tiny_chunks, **chunked),
        "2^18 JSON keys and values": lambda: send.complete(logit_bias=keys),
        "2^15 fractions in an earlier call": lambda: send.chat(
            messages=earlier_call({"a": [1e-300 / 3] * MAX_FRACTIONS})
        ),
        "52,000 messages": lambda: send.chat(messages=HELLO * (VALUES // 5)),
        "6 million token ids": lambda: send.complete(prompt=[1000] * (MAX_TOKEN_IDS - 100)),
        "10 million characters of text": lambda: send.complete(prompt="a " * 5_000_000),
        "`/tokenize`, 2^22 characters": lambda: send.post(
            "/tokenize", {"prompt": "1" * MAX_TOKENIZED_LENGTH, "return_token_strs": True}
        ),
        "`/detokenize`, 2^22 ids": lambda: send.post(
            "/detokenize", {"tokens": [1000] * MAX_TOKENIZED_LENGTH}
        ),
    }


def agent_cases(send):
    count = "/v1/messages/count_tokens"
    functions = [tool["function"] for tool in tools(512, 120)]
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{"}
    result = {"type": "tool_result", "tool_use_id": "1"}
    labels = {f"{index:03}" + "max_tokens" * 9: 1 for index in range(256)}
    return {
        "32 MiB of half emojis": lambda: send.complete(prompt="\ud83d" * (BODY // 6)),
        "6 million token ids, and half an emoji": lambda: send.complete(
            prompt=[1000] * (MAX_TOKEN_IDS - 100), user="\ud83d"
        ),
        "256 unknown keys": lambda: send.chat(**labels),
        "Responses, 29,000 calls that were cut short": lambda: send.respond(
            input=[*HELLO, *[call] * (VALUES // 9)]
        ),
        "Responses, 512 tools with 2^18 values": lambda: send.respond(tools=functions),
        "Responses, a stream that repeats 32 MiB of metadata": lambda: send.respond(
            metadata={"a": "a" * BODY}, stream=True
        ),
        "Responses, an unstreamed reply of 4,096 tokens": lambda: send.respond(
            max_output_tokens=4096, ignore_eos=True
        ),
        "Messages, 52,000 tool results": lambda: send.message(
            messages=[{"role": "user", "content": [result] * (VALUES // 5)}]
        ),
        "Messages, 32 MiB of text": lambda: send.message(system="a " * (BODY // 2)),
        "`count_tokens`, 2^22 characters": lambda: send.message(
            count, system="1" * (MAX_TOKENIZED_LENGTH - 1024)
        ),
    }


def grpc_cases(send):
    message = field(1, field(1, b"user"))
    request_ids = field(1, b"a") * (MAX_FIELDS - 1)
    return {
        "gRPC, 16 million messages": lambda: send.call(KVSPAN, field(3, b"\n\0" * (BODY // 2))),
        "gRPC, 2^18 fields of messages": lambda: send.call(
            KVSPAN, field(3, message * (MAX_FIELDS // 2 - 1))
        ),
        "gRPC, 32 MiB of token ids": lambda: send.call(KVSPAN, field(2, field(1, b"\5" * BODY))),
        "gRPC, 32 MiB of text": lambda: send.call(KVSPAN, field(1, b"a" * BODY)),
        "vLLM's gRPC, 16 million inputs": lambda: send.call(VLLM, field(11, b"") * (BODY // 2)),
        "vLLM's gRPC, 2^18 ids to abort": lambda: send.call(
            VLLM.replace("Generate", "Abort"), request_ids
        ),
    }


def option_cases(send):
    stops = [" the" * 255 + f"{index:04}" for index in range(options.MAX_STOP_STRINGS)]
    many = {"n": options.MAX_N, "ignore_eos": True}
    return {
        "The first grammar": lambda: send.constrain(json_object=True),
        "A schema of 2^20 characters": lambda: send.constrain(json={"enum": words(SCHEMA)}),
        "A choice of 2^20 characters": lambda: send.constrain(choice=words(SCHEMA)),
        "A regex of 2^20 characters": lambda: send.constrain(regex="|".join(words(SCHEMA))),
        "The regex `[ab]*a[ab]{1000}`, `n` 128": lambda: send.constrain(
            n=128, regex="[ab]*a[ab]{1000}"
        ),
        "A choice of 2^16 characters, `n` 128": lambda: send.constrain(
            n=128, choice=words(1 << 16)
        ),
        "An ambiguous grammar, `n` 64": lambda: send.constrain(
            n=64, max_tokens=14, grammar="start: s\ns: s s | /[a-zA-Z ]/"
        ),
        "512 tools, with 2^18 values": lambda: send.chat(tools=tools(512, 120)),
        "512 strict tools": lambda: send.chat(tools=tools(512, 1, strict=True)),
        # The bias makes every token " the", so that each stop string nearly matches throughout.
        "64 stop strings of 1,024 characters, `n` 128": lambda: send.complete(
            stop=stops, logit_bias={"260": 100}, max_tokens=260, **many
        ),
        "1,024 biases and 256 stop ids, 1,024 choices": lambda: send.complete(
            prompt=["Hi"] * 8,
            logit_bias=dict.fromkeys(map(str, range(options.MAX_BIASES)), 1),
            stop_token_ids=[*range(options.MAX_STOP_IDS)],
            **many,
        ),
    }


def size_cases(send):
    """These need no real vocabulary, and a small one makes logprobs quick to compute."""
    longest = [5] * (CONTEXT - 8)
    scored = {"prompt": [[5] * 4096] * 48, "echo": True, "logprobs": 20}
    sampling = pb.SamplingOptions(max_tokens=1, logprobs=20, prompt_logprobs=True)
    scored_rpc = pb.GenerateRequest(token_ids=pb.TokenIds(ids=[5] * 32768), sampling=sampling)
    many = {"prompt": [5], "n": 128, "ignore_eos": True, "logprobs": 20}
    return {
        "2^24 prompt tokens, as `n` 128": lambda: send.complete(5, prompt=longest, n=128),
        "6 million prompt tokens, in 1,024 prompts": lambda: send.complete(
            10, prompt=[[index % 500, index // 500] * 2900 for index in range(1024)]
        ),
        "2^22 prompt logprobs": lambda: send.complete(**scored),
        "gRPC, 20 logprobs for each of 32,768 prompt tokens": lambda: send.call(
            KVSPAN, scored_rpc.SerializeToString()
        ),
        "An unstreamed reply of 1 GiB": lambda: send.complete(max_tokens=2900, **many),
        "An unstreamed reply of 5 GiB": lambda: send.complete(max_tokens=16000, **many),
    }


def blank_image(side, format="PNG", mode="RGB", **options):
    return vision.encode(PIL.Image.new(mode, (side, side)), format, **options)


def png_of_empty_chunks():
    png = blank_image(64)
    chunk = struct.pack(">I4sI", 0, b"eMPt", zlib.crc32(b"eMPt"))
    header_length = 33
    return png[:header_length] + chunk * (IMAGES.max_bytes // 12 - 100) + png[header_length:]


def image_cases(send):
    def largest(*kind, **options):
        return send.show([blank_image(int(IMAGES.max_pixels**0.5), *kind, **options)])

    def most(**body):
        return send.show([blank_image(IMAGE_SIDE)] * IMAGES.max_count, seconds=30, **body)

    return {
        "The first image": lambda: send.show([blank_image(64)]),
        "A PNG image of 20 MiB": lambda: send.show([vision.encode(vision.picture(0, 2600, 2600))]),
        "An image of 20 MiB in empty chunks": lambda: send.show([png_of_empty_chunks()]),
        "A JPEG image of 64 million pixels": lambda: largest("JPEG"),
        "A transparent PNG image of 64 million pixels": lambda: largest("PNG", "RGBA"),
        "A WebP image of 64 million pixels": lambda: largest("WEBP", method=0),
        "A GIF image of 64 million pixels": lambda: largest("GIF", "P"),
        "32 images, of 190 MiB when resized": most,
        "The same images, `n` 2": lambda: most(n=2),
    }


def text_model(vocab_size):
    shape = dict(vocab_size=vocab_size, max_position_embeddings=CONTEXT, num_hidden_layers=1)
    return zoo.tiny("llama", tokenizer=True, **shape)


def vision_model():
    """A tiny Qwen3.5 whose image tokens have as many pixels as the published ones'."""
    tower, processor_class, _ = vision.FAMILIES["qwen3_5"]
    size = {"shortest_edge": 256**2, "longest_edge": IMAGE_SIDE**2}
    family = (tower | {"patch_size": 16}, processor_class, {"patch_size": 16, "size": size})
    with mock.patch.dict(vision.FAMILIES, qwen3_5=family):
        return vision.chatty("qwen3_5", max_position_embeddings=CONTEXT)


def find_router(server):
    port = int(server.url.rpartition(":")[2])
    for process in server.descendants():
        if any(c.status == "LISTEN" and c.laddr.port == port for c in process.net_connections()):
            return process
    raise AssertionError("no router found")


def measure(server, router, send):
    """Return a request's status, the two stalls in ms, and the router's peak memory in MiB."""
    pids = [router.pid, *(worker["pids"][0] for worker in server.workers().values())]
    files = [Path(server.folder, f"stall-{pid}") for pid in pids]
    for file in files:
        with file.open("r+b") as opened:
            opened.write(bytes(8))
    sizes = [router.memory_info().rss]
    done = threading.Event()

    def watch_memory():
        while not done.wait(0.05):
            sizes.append(router.memory_info().rss)

    threading.Thread(target=watch_memory, daemon=True).start()
    status = send()
    wait_until(lambda: not any(w["running"] or w["waiting"] for w in server.workers().values()))
    time.sleep(0.5)  # freeing the request counts too
    done.set()
    stalls = [1000 * struct.unpack("d", file.read_bytes())[0] for file in files]
    return status, stalls[0], max(stalls[1:]), (max(sizes) - sizes[0]) >> 20


def run_cases(make_model, groups, only):
    """Serve a tiny model, print a row for each case, and return the longest stall."""
    sender = Sender(server=None)
    cases = {
        name: send
        for group in groups
        for name, send in group(sender).items()
        if re.search(only, name)
    }
    if not cases:
        return 0
    model = make_model()
    longest = 0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(PROBE)
        paths = [folder, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {"PYTHONPATH": os.pathsep.join(paths)}
        with Server(folder, model, environment=environment, max_model_len=CONTEXT) as server:
            sender.server = server.ready()
            router = find_router(server)
            sender.complete(prompt=[5, 6])
            for name, send in cases.items():
                status, router_ms, worker_ms, memory = measure(server, router, send)
                row = f"| {name} | {status} | {router_ms:.0f} | {worker_ms:.0f} | {memory} |"
                print(row, flush=True)
                longest = max(longest, router_ms, worker_ms)
    return longest


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run only the inputs whose names match this")
    parser.add_argument("--max-ms", type=float, default=500, help="fail on a longer stall")
    arguments = parser.parse_args()
    print(
        "| Input | Reply | Router, ms | Worker, ms | Router's growth, MiB |\n|---|---|---|---|---|"
    )
    text_cases = [body_cases, agent_cases, grpc_cases, option_cases]
    longest = max(
        run_cases(partial(text_model, 49152), text_cases, arguments.only),
        run_cases(partial(text_model, 512), [size_cases], arguments.only),
        run_cases(vision_model, [image_cases], arguments.only),
    )
    sys.exit(1 if longest > arguments.max_ms else 0)


if __name__ == "__main__":
    main()
