"""The image input of Qwen3.5, Gemma 3 and GLM-5.3-Flash.

A reader is given the wrapper's config and the image processor's settings, both with transformers'
defaults filled in, and the text model's description.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.blocks import Attention, Rope
from ..spec.model import ModelSpec
from ..spec.vision import VisionSpec
from .common import Config, get_int, require

_DEFAULT_MROPE_SECTION = (11, 11, 10)
# The PIL image processors, by wrapper. The default ones need torchvision.
PROCESSORS = {
    "qwen3_5": "Qwen2VLImageProcessorPil",
    "qwen3_5_moe": "Qwen2VLImageProcessorPil",
    "glm5_next": "Glm5NextImageProcessorPil",
    "gemma3": "Gemma3ImageProcessorPil",
}


def read(config: Config, processor: Config, text: ModelSpec) -> VisionSpec:
    """Describe a model's image input, or raise a ConfigError if it is not supported."""
    require(processor, "do_resize", True)
    spec = _READERS[config["model_type"]](config, processor, text)
    if not 0 <= spec.token_id < text.vocab_size:
        raise ConfigError(f"the image token, {spec.token_id}, is outside the vocabulary")
    if processor["do_rescale"]:
        spec = replace(spec, rescale=processor["rescale_factor"])
    if processor["do_normalize"]:
        mean = _per_channel(processor["image_mean"])
        spec = replace(spec, mean=mean, std=_per_channel(processor["image_std"]))
    return spec


def _read_qwen(config: Config, processor: Config, text: ModelSpec) -> VisionSpec:
    spec = _read_patch_merger(config, processor, text)
    options = config["text_config"]["rope_parameters"]
    require(options, "mrope_interleaved", True)
    section = options.get("mrope_section") or _DEFAULT_MROPE_SECTION
    blocks = (layer.mixer.block for layer in text.layers)
    ropes = (block.rope for block in blocks if isinstance(block, Attention))
    num_pairs = next((rope.rotary_dim // 2 for rope in ropes if isinstance(rope, Rope)), 0)
    # The axes take turns, until rows or columns have had their share. Time has the rest.
    axes = tuple(pair % 3 if pair // 3 < section[pair % 3] else 0 for pair in range(num_pairs))
    max_pixels = get_int(processor["size"], "longest_edge")
    return replace(spec, max_tokens=max_pixels // spec.token_pixels**2, rope_axes=axes)


def _read_glm(config: Config, processor: Config, text: ModelSpec) -> VisionSpec:
    spec = _read_patch_merger(config, processor, text)
    return replace(spec, max_tokens=get_int(processor, "max_image_tokens"))


def _read_patch_merger(config: Config, processor: Config, text: ModelSpec) -> VisionSpec:
    """Describe a tower that takes any size, and merges each square of patches into a token."""
    tower = config["vision_config"]
    require(tower, "in_channels", 3)
    require(tower, "out_hidden_size", text.hidden_size)
    require(tower, "deepstack_visual_indexes", [])
    merge_size = get_int(tower, "spatial_merge_size")
    require(processor, "merge_size", merge_size)
    for key in ("patch_size", "temporal_patch_size"):
        require(processor, key, get_int(tower, key))
    return VisionSpec(
        model_type=config["model_type"],
        token_id=config["image_token_id"],
        token_pixels=tower["patch_size"] * merge_size,
        max_tokens=0,
        working_values=_count_working_values(tower) * merge_size**2,
        processor_class=PROCESSORS[config["model_type"]],
        processor=dict(processor),
    )


def _read_gemma(config: Config, processor: Config, text: ModelSpec) -> VisionSpec:
    tower = config["vision_config"]
    require(tower, "num_channels", 3)
    require(processor, "do_pan_and_scan", False)
    image_size = get_int(tower, "image_size")
    require(processor["size"], "height", image_size)
    require(processor["size"], "width", image_size)
    num_tokens = get_int(config, "mm_tokens_per_image")
    side = math.isqrt(num_tokens)
    if side**2 != num_tokens or image_size % (side * get_int(tower, "patch_size")):
        raise ConfigError(f"mm_tokens_per_image: {num_tokens} tokens do not tile the image")
    token_pixels = image_size // side
    return VisionSpec(
        model_type=config["model_type"],
        token_id=config["image_token_index"],
        token_pixels=token_pixels,
        max_tokens=num_tokens,
        working_values=_count_working_values(tower) * (token_pixels // tower["patch_size"]) ** 2,
        processor_class=PROCESSORS[config["model_type"]],
        processor=dict(processor),
        bidirectional=True,
        enclosing_ids=(config["boi_token_index"], config["eoi_token_index"]),
    )


def _count_working_values(tower: Config) -> int:
    """Estimate the values that a tower's layer holds at once for one patch."""
    return 2 * get_int(tower, "intermediate_size") + 8 * get_int(tower, "hidden_size")


def _per_channel(value: float | list[float]) -> tuple[float, ...]:
    values = (value,) * 3 if isinstance(value, int | float) else tuple(value)
    if len(values) != 3:
        raise ConfigError(f"image_mean and image_std: expected three channels, got {value}")
    return values


_READERS: dict[str, Callable[[Config, Config, ModelSpec], VisionSpec]] = {
    "qwen3_5": _read_qwen,
    "qwen3_5_moe": _read_qwen,
    "glm5_next": _read_glm,
    "gemma3": _read_gemma,
}
