"""Images on their way through the router: every API, real files, the limits and URLs."""

import asyncio
import base64
import contextlib
import http.server
import io
import struct
import threading
import time
import zlib

import grpc
import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
import pytest
from transformers import AutoTokenizer, Gemma3ImageProcessorPil, Gemma3Processor

from kvspan.core.errors import ConfigError, ContextLengthError, RequestError
from kvspan.core.messages import Peer
from kvspan.core.options import RequestOptions
from kvspan.core.settings import RouterSettings, parse_settings
from kvspan.router.client import AsyncClient
from kvspan.router.dispatch.generation import Overloaded
from kvspan.router.intake import image_reader, image_urls
from kvspan.router.intake.processor import GenerationRequest, InputProcessor
from kvspan.router.server import RouterServer
from kvspan.router.text.conversation import Conversation
from kvspan.router.text.images import ChatImages
from support import scripted, vision
from support.vision import Example, encode, picture
from support.workers import SECRET, in_loop, node, until

PNG = encode(picture(0))
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"


class Host(http.server.BaseHTTPRequestHandler):
    """A host of images. /to/ADDRESS redirects, and /endless never stops sending."""

    def do_GET(self):
        self.server.paths.append(self.path)
        target = self.path if self.path == "/loop" else self.path.partition("/to/")[2]
        self.send_response(302 if target else 404 if self.path == "/absent" else 200)
        self.send_header("Location", target)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(PNG)
            while self.path in ("/endless", "/slow"):
                self.wfile.write(PNG if self.path == "/endless" else b"0")
                time.sleep(0.002)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.paths = []
        server.name = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def served(host):
    """A router of a Qwen3.5, with scripted workers."""
    model = vision.served_model(
        vision.chatty("qwen3_5"),
        max_count=12,
        max_bytes=100_000,
        max_pixels=200_000,
        allowed_hosts=[host.name, f"localhost:{host.server_port}"],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scripted, "ServedModel", lambda *_, **__: model)
        with scripted.deploy() as deployment:
            deployment.decode.script = [5, scripted.EOS]
            yield deployment


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def chat(served, *content, role="user", **more):
    messages = [{"role": role, "content": list(content), **more}]
    return served.call("/v1/chat/completions", {"messages": messages})


def prompt_of(served, *content):
    status, reply = chat(served, *content)
    assert status == 200, reply
    return served.decode.submitted().prompt


def refusal_of(served, *content, **options):
    status, reply = chat(served, *content, **options)
    assert status == 400, reply
    return reply["error"]["message"]


def data_url(data):
    return "data:image/jpeg;base64," + base64.b64encode(data).decode()


def test_every_api_gives_the_same_prompt(served, host):
    expected = prompt_of(served, "Look:", image_part(URL), "What is it?", "Be brief.")
    assert [(image.rows, image.columns) for image in expected.images] == [(6, 8)]
    before = {"type": "text", "text": "Look:"}
    after = [{"type": "text", "text": "What is it?"}, {"type": "text", "text": "Be brief."}]
    source = {"type": "base64", "media_type": "image/png", "data": BASE64}
    address = {"type": "url", "url": f"http://{host.name}/a.png"}
    for path, key, image in [
        ("/v1/chat/completions", "messages", {"type": "image_url", "image_url": URL}),
        ("/v1/responses", "input", {"type": "input_image", "image_url": URL, "detail": "high"}),
        ("/v1/messages", "messages", {"type": "image", "source": source}),
        ("/v1/messages", "messages", {"type": "image", "source": address}),
    ]:
        body = {key: [{"role": "user", "content": [before, image, *after]}], "max_tokens": 4}
        status, reply = served.call(path, body)
        assert status == 200, reply
        assert served.decode.submitted().prompt == expected
    counted = served.call("/v1/messages/count_tokens", body)[1]
    assert counted == {"input_tokens": len(expected.tokens)}
    messages = [{"role": "user", "content": [before, image_part(URL), *after]}]
    assert served.call("/tokenize", {"messages": messages})[1]["tokens"] == expected.tokens

    messages = [{"role": "user", "content": ["Look:", PNG, "What is it?", "Be brief."]}]
    list(served.client.generate(messages=messages))
    assert served.decode.submitted().prompt == expected
    assert served.client.place(messages=messages).prompt_tokens == len(expected.tokens)
    with pytest.raises(grpc.RpcError, match=r"parts\[0\]: is not a JPEG"):
        list(served.client.generate(messages=[{"role": "user", "content": [b"no image"]}]))


def test_a_tool_may_return_an_image(served):
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    image = {"type": "image", "source": {"type": "base64", "data": BASE64}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    turns = [("user", "Go"), ("assistant", [call]), ("user", [result])]
    messages = [{"role": role, "content": content} for role, content in turns]
    items = [
        {"role": "user", "content": "Go"},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "1",
            "output": [{"type": "input_image", "image_url": URL}],
        },
    ]
    assert served.call("/v1/messages", {"messages": messages, "max_tokens": 4})[0] == 200
    prompt = served.decode.submitted().prompt
    assert served.call("/v1/responses", {"input": items})[0] == 200
    assert served.decode.submitted().prompt == prompt and len(prompt.images) == 1


def test_a_typed_placeholder_is_no_image(served):
    typed = "<|vision_start|><|image_pad|><|vision_end|>"
    assert not prompt_of(served, typed).images
    plain = prompt_of(served, image_part(URL))
    prompt = prompt_of(served, typed, image_part(URL), typed)
    assert [image.offset for image in prompt.images] == [plain.images[0].offset + 3]
    assert len(prompt.tokens) == len(plain.tokens) + 6
    # Nor can it stand in for an image that the template drops.
    assert "shows no image" in refusal_of(served, image_part(URL), typed, name="blind")
    assert "only in a user's message" in refusal_of(served, image_part(URL), role="system")


def test_ordinary_photos_give_the_pixels_that_a_viewer_shows(served):
    def pixels_of(data):
        (image,) = prompt_of(served, image_part(data_url(data))).images
        return image.rows, image.columns, image.pixels

    def assert_shows(data, expected):
        assert pixels_of(data) == pixels_of(encode(expected.convert("RGB")))

    upright = picture(1)
    for orientation in range(1, 9):
        exif = PIL.Image.Exif()
        exif[PIL.ExifTags.Base.Orientation] = orientation
        jpeg = encode(upright, "JPEG", exif=exif)
        assert_shows(jpeg, PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(jpeg))))
    half_clear = upright.convert("RGBA")
    half_clear.paste((0, 0, 0, 0), (0, 0, 32, 48))
    half_white = upright.copy()
    half_white.paste("white", (0, 0, 32, 48))
    assert_shows(encode(half_clear), half_white)
    assert_shows(encode(half_clear, "WEBP", lossless=True), half_white)
    grey = upright.convert("L")
    assert_shows(encode(grey), grey)
    assert_shows(encode(PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey)
    frame = upright.quantize()
    assert_shows(encode(frame, "GIF", save_all=True, append_images=[picture(2)]), frame)
    for data in (
        encode(upright.convert("CMYK"), "JPEG"),
        encode(upright, "JPEG", progressive=True, exif=b"Exif\0\0damaged"),
    ):
        assert_shows(data, PIL.Image.open(io.BytesIO(data)))


def test_base64_is_taken_as_tools_write_it(served, monkeypatch):
    monkeypatch.setattr(image_urls, "_SLICE_LENGTH", 1001)
    expected = prompt_of(served, image_part(URL))
    for text in (base64.encodebytes(PNG), base64.urlsafe_b64encode(PNG + b"\0").rstrip(b"=")):
        url = " DATA:image/jpg;charset=utf-8;BASE64," + text.decode()
        assert prompt_of(served, image_part(url)) == expected


def png_header(width, height):
    """Return a PNG that claims this size, and has no pixels to show for it."""
    chunk = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_are_checked_before_any_image_is_decoded(served, monkeypatch):
    assert "is damaged" in refusal_of(served, image_part(data_url(PNG[:-900])))
    decoded = []
    monkeypatch.setattr(image_reader, "_decode", decoded.append)
    for urls, problem in [
        ([URL] * 12, "content[12]: the request has 13 images, and images.max_count is 12"),
        ([data_url(PNG + bytes(100_000))], "content[1]: the image has more than the 100000 bytes"),
        ([data_url(png_header(500, 401))], "500 x 401 has more than the 200000 pixels"),
        ([data_url(png_header(60_000, 60_000))], "more than the 200000 pixels"),
        ([data_url(png_header(70_000, 1))], "sides must be at most"),
        ([data_url(png_header(1000, 2))], "aspect ratio"),
        ([URL] * 10, "maximum context length is 512"),
        ([data_url(encode(picture(0), "TIFF"))], "is not a JPEG, PNG, WebP or GIF"),
        (["data:image/png;base64,AAAA"], "is not a JPEG"),
        (["data:image/png;base64,A*AA"], "not valid base64"),
        (["data:image/png,AAAA"], "must begin like"),
        (["picture.png"], "must be a data URL"),
    ]:
        assert problem in refusal_of(served, *map(image_part, [URL, *urls]))
    assert not decoded


def test_a_file_of_endless_parts_is_refused():
    reader = vision.reader(vision.chatty("qwen3_5"))
    chunks = struct.pack(">I4sI", 0, b"eMPt", zlib.crc32(b"eMPt")) * 200_000
    jpeg = encode(picture(0), "JPEG")
    for data in [
        PNG[:33] + chunks + PNG[33:],
        PNG[:-12] + chunks + PNG[-12:],
        jpeg[:2] + b"\xff" * 200_000 + jpeg[2:],
    ]:
        with pytest.raises(RequestError, match="too many parts"):
            reader.read(reader.inspect("image", data))


def test_a_progressive_jpeg_is_read_unless_it_has_endless_scans():
    reader = vision.reader(vision.chatty("qwen3_5"))
    jpeg = encode(picture(0), "JPEG", progressive=True)
    assert reader.read(reader.inspect("image", jpeg))
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    with pytest.raises(RequestError, match="at most 100 scans"):
        reader.inspect("image", jpeg[:-2] + last_scan * 100 + jpeg[-2:])


def test_only_a_listed_host_is_asked_and_it_cannot_redirect_elsewhere(served, host, monkeypatch):
    base = f"http://{host.name}"
    expected = prompt_of(served, image_part(URL))
    assert prompt_of(served, image_part(f"{base}/to/{base}/moved")) == expected
    host.paths.clear()
    for url, problem in [
        (f"{base}/to/http://localhost:{host.server_port}/other", "redirects elsewhere"),
        (f"{base}/absent", "status 404"),
        (f"{base}/endless", "images.max_bytes"),
        (f"{base}/loop", "redirects more than 3 times"),
        (f"http://user:secret@{host.name}/other", "user name or a password"),
        (f"ftp://{host.name}/other", "must be a data URL"),
    ]:
        assert problem in refusal_of(served, image_part(url))
    assert "/other" not in host.paths
    monkeypatch.setattr(image_urls, "FETCH_SECONDS", 0.1)
    assert "did not arrive" in refusal_of(served, image_part(f"{base}/slow"))

    for allowed in ([], ["127.0.0.1"], ["localhost:" + str(host.server_port)]):
        settings = parse_settings({"model": "m", "images": {"allowed_hosts": allowed}}).images
        with pytest.raises(RequestError, match=r"is not in images\.allowed_hosts"):
            image_urls.check_address("image", f"{base}/a.png", settings)
    with pytest.raises(ConfigError, match="expected a host"):
        parse_settings({"model": "m", "images": {"allowed_hosts": [base]}})


def request_of(*parts):
    """Make a request of one message, whose parts are texts and image files."""
    images = ChatImages()
    texts = [part if isinstance(part, str) else images.add("image", part) for part in parts]
    conversation = Conversation([{"role": "user", "content": images.join(texts)}], images=images)
    return GenerationRequest("id", [conversation], RequestOptions())


@in_loop
async def test_gemmas_prompt_is_that_of_its_own_processor():
    folder = vision.chatty("gemma3")
    marks = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
    names = {f"{name}_token": text for name, text in marks.items()}
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    reference = Gemma3Processor(
        Gemma3ImageProcessorPil.from_pretrained(folder), tokenizer, None, 36
    )
    parts = [{"type": "image"}, {"type": "text", "text": "and\n"}, {"type": "image"}]
    messages = [{"role": "user", "content": parts}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    expected = reference(images=[[picture(0), picture(0)]], text=[text])

    processor = InputProcessor(vision.served_model(folder))
    (prompt,) = (await processor.process(request_of(PNG, "and\n", PNG))).prompts
    assert prompt.token_ids == list(expected["input_ids"][0])
    positions = [at for image in prompt.images for at in range(image.offset, image.stop)]
    assert positions == np.flatnonzero(expected["token_type_ids"][0]).tolist()

    def refuse(num_bytes):
        raise Overloaded(str(num_bytes))

    with pytest.raises(Overloaded, match=str(3 * 48 * 48)):
        await processor.process(request_of(PNG), refuse)
    with pytest.raises(ContextLengthError):
        await processor.process(request_of(*[PNG] * 14))  # with their marks, they are too long
    with pytest.raises(RequestError, match=r"takes no images: images\.max_count is 0"):
        await InputProcessor(vision.served_model(folder, max_count=0)).process(request_of(PNG))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "glm5_next"])
@in_loop
async def test_an_answer_about_an_image_outlives_its_worker(family):
    folder = vision.chatty(family)
    settings = RouterSettings(http_port=0, grpc_port=0)
    router = RouterServer(vision.served_model(folder), settings, SECRET)
    messages = [{"role": "user", "content": [PNG, "What is this?"]}]
    async with contextlib.AsyncExitStack() as stack:
        first, second = [await stack.enter_async_context(node(folder)) for _ in range(2)]
        stack.push_async_callback(router.stop)
        _, port = await router.start()
        client = await stack.enter_async_context(AsyncClient(f"127.0.0.1:{port}"))
        await router.attach([Peer("decode", 0, first.peer.address)])

        def fail_after_some_tokens(step):
            if step.num_computed[0] > len(request.tokens) + 4:
                attached.wait()
                raise RuntimeError("the device has failed")
            return run(step)

        attached = threading.Event()
        run = first.rank.runner.run
        first.rank.runner.run = fail_after_some_tokens
        processed = await router._service.processor.process(request_of(*messages[0]["content"]))
        (prompt,) = processed.prompts
        request = Example(folder, prompt.token_ids, prompt.images, [picture(0)])
        options = {"max_tokens": 12, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        entries = []

        async def collect():
            async for reply in client.generate(messages=messages, **options):
                entries.extend(reply.logprobs)

        collecting = asyncio.create_task(collect())
        try:
            await until(lambda: entries or collecting.done())
            await router.attach([Peer("decode", 1, second.peer.address)])
        finally:
            attached.set()
        await collecting
        assert len(entries) == 12 and second.counters.prefill_tokens == len(request.tokens)
        request.judge([entry.token_id for entry in entries], [entry.logprob for entry in entries])
