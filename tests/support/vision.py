"""Tiny models that take images, prompts for them, and a check of an answer against transformers."""

import atexit
import functools
import io
import random
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import PIL.Image
import torch
from msgspec.structs import replace

from kvspan.core.settings import ImageSettings
from kvspan.models.loading.source import open_model
from kvspan.router.intake.defaults import ServedModel
from kvspan.router.intake.image_reader import ImageReader
from support import zoo

IMAGE_TOKEN = 505
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_MERGING = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN = (
    _MERGING | {"num_position_embeddings": 16},
    "Qwen2VLImageProcessorPil",
    {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
)
# For each family: its tower's config, and its image processor's class and settings.
FAMILIES = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma3": (
        _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 48},
        "Gemma3ImageProcessorPil",
        {"size": {"height": 48, "width": 48}},
    ),
    "glm5_next": (
        _MERGING | {"projection_intermediate_size": 48},
        "Glm5NextImageProcessorPil",
        {"patch_size": 4, "min_image_tokens": 4, "max_image_tokens": 64},
    ),
}


def write(family, folder, ids=None, **text):
    """Save a model with its image processor. `ids` overrides the config's special token ids."""
    import transformers

    tower, processor_class, settings = FAMILIES[family]
    wrapper = {"vision_config": dict(tower), "image_token_id": IMAGE_TOKEN}
    if family == "gemma3":
        wrapper = {"vision_config": dict(tower), "image_token_index": IMAGE_TOKEN}
        wrapper["mm_tokens_per_image"] = 36  # more than its window
    zoo.build(family, wrapper=wrapper | (ids or {}), **text).save_pretrained(folder)
    getattr(transformers, processor_class)(**settings).save_pretrained(folder)
    return Path(folder)


@functools.cache
def tiny(family):
    """Return a model's folder, written once per process. Copy it before changing it."""
    folder = tempfile.mkdtemp(prefix=f"kvspan-{family}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write(family, folder)


# For each family: the marks that its template writes for an image, and its config's special tokens.
_MARKS = {
    "qwen3_5": ("<|vision_start|><|image_pad|><|vision_end|>", {"image_token_id": "<|image_pad|>"}),
    "glm5_next": ("<|begin_of_image|><|image|><|end_of_image|>", {"image_token_id": "<|image|>"}),
    "gemma3": (
        "<start_of_image>",
        {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
    ),
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif m.name != 'blind' %}MARKS{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def chatty(family, **text):
    """Return the folder of a model with a tokenizer, and a chat template that shows images."""
    from transformers import AutoTokenizer

    folder = tempfile.mkdtemp(prefix=f"kvspan-{family}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    marks, special = _MARKS[family]
    tokenizer = AutoTokenizer.from_pretrained(zoo.TOKENIZER)
    tokenizer.add_tokens([*re.findall("<.*?>", marks), *special.values()], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("MARKS", marks)
    tokenizer.save_pretrained(folder)
    ids = {key: tokenizer.convert_tokens_to_ids(text) for key, text in special.items()}
    return write(family, folder, ids, vocab_size=len(tokenizer), **text)


def served_model(folder, **settings):
    """Describe a model for a router. `settings` are those of the `images` section."""
    source = open_model(str(folder))
    return ServedModel(
        name="tiny",
        folder=folder,
        vocab_size=source.spec.vocab_size,
        max_model_len=512,
        vision=source.vision,
        image_settings=ImageSettings(**settings),
    )


def picture(seed, width=64, height=48):
    pixels = random.Random(seed).randbytes(3 * width * height)
    return PIL.Image.frombytes("RGB", (width, height), pixels)


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@functools.cache
def reader(folder):
    return ImageReader(open_model(str(folder)).vision.spec, ImageSettings())


@dataclass
class Example:
    """A prompt, with the pictures that its images were made from."""

    folder: Path
    tokens: list
    images: tuple
    pictures: list

    @classmethod
    def of(cls, folder, *parts):
        """Join lists of tokens and pictures."""
        example = cls(folder, [], (), [])
        for part in parts:
            if isinstance(part, PIL.Image.Image):
                image = reader(folder).read(reader(folder).inspect("image", encode(part)))
                example.images += (replace(image, offset=len(example.tokens)),)
                example.pictures.append(part)
                part = [IMAGE_TOKEN] * image.stop
            example.tokens += part
        return example

    def ask(self, node, max_tokens=8, request=None, **options):
        request = {"images": self.images} | (request or {})
        return node.ask(self.tokens, max_tokens, request=request, **options)

    async def check(self, node, max_tokens=8, **options):
        call = await self.ask(node, max_tokens, **options)
        assert len(call.tokens) == max_tokens
        self.judge(call.tokens, call.logprobs)
        return call

    def judge(self, tokens, logprobs):
        """Assert that each token is transformers' greedy choice, at its logprob."""
        expected = self.reference_logprobs(tokens[:-1])[len(self.tokens) - 1 :]
        zoo.judge_by(expected, len(self.tokens), tokens, logprobs)

    @torch.no_grad()
    def reference_logprobs(self, answer):
        """Run transformers' own image processor and model, on the original pictures.

        transformers takes every image token for part of an image. So those that are not get
        another id, and their own embedding back.
        """
        import transformers

        model = zoo._reference(str(self.folder))
        family = model.config.model_type
        processor = getattr(transformers, FAMILIES[family][1]).from_pretrained(self.folder)
        inputs = dict(processor(images=self.pictures, return_tensors="pt"))
        inputs.pop("num_crops", None)
        ids = torch.tensor([self.tokens + answer])
        is_image = torch.zeros_like(ids)
        for image in self.images:
            is_image[0, image.offset : image.stop] = 1
        if family != "glm5_next":
            inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = is_image
        embedding = model.get_input_embeddings()
        embedded = embedding(ids)
        is_typed = (ids == model.config.image_token_id) & (is_image == 0)
        with embedding.register_forward_hook(lambda *_: embedded):
            logits = model(ids.masked_fill(is_typed, 0), use_cache=False, **inputs).logits
        return logits[0].float().log_softmax(-1)
