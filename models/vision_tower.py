"""The vision tower, which turns an image into the embeddings of its tokens.

Its layers are transformers' own modules. They run from Python, outside the ops and their graphs.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import ConfigError
from ..core.prompt import Image
from ..kernels.device import upload
from ..kernels.interface import Ops
from .loading.source import ModelSource
from .loading.vision import VisionSource
from .loading.weights import read_tower


class VisionTower:
    """A model's vision tower on one device. It takes no memory until `load` is called."""

    def __init__(self, source: ModelSource, vision: VisionSource, ops: Ops) -> None:
        self._source = source
        self._vision = vision
        self._ops = ops
        self._modules: Any = None

    @property
    def is_loaded(self) -> bool:
        return self._modules is not None

    def estimate_bytes(self, max_model_len: int) -> int:
        """Estimate the memory that the weights take, and the largest image while it is encoded."""
        spec = self._vision.spec
        num_values = min(spec.max_tokens, max_model_len) * spec.working_values
        return (self._vision.num_parameters + num_values) * self._ops.activation_dtype.itemsize

    def load(self) -> None:
        """Read the weights, or raise a ConfigError. Another thread may run steps meanwhile."""
        ops = self._ops
        modules = _build_modules(self._source.raw_config, ops.device)
        weights = {
            name.replace("vision_tower.vision_model.", "vision_tower."): tensor
            for name, tensor in read_tower(self._source, self._vision, ops)
        }
        try:
            modules.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:500]
            raise ConfigError(f"the vision tower does not fit its config: {cause}") from None
        self._modules = modules.eval()

    @torch.no_grad()
    def encode(self, image: Image) -> Tensor:
        """Return the embeddings [tokens, hidden size] of an image."""
        # Beside the C back end torch has one thread, since it otherwise runs only small jobs.
        num_threads = torch.get_num_threads()
        torch.set_num_threads(max(num_threads, self._ops.num_threads))
        try:
            return self._run(self._normalise(image))
        finally:
            torch.set_num_threads(num_threads)

    def _normalise(self, image: Image) -> Tensor:
        spec = self._vision.spec
        device = self._ops.device
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(spec.pixel_shape(image))
        mean, std = upload(np.array([spec.mean, spec.std], np.float32), device)[..., None, None]
        values = upload(pixels.copy(), device).float()
        return values.mul_(spec.rescale).sub_(mean).div_(std).to(self._ops.activation_dtype)

    def _run(self, pixels: Tensor) -> Tensor:
        if "visual" not in self._modules:
            hidden = self._modules.vision_tower(pixel_values=pixels[None]).last_hidden_state
            return self._modules.multi_modal_projector(hidden)[0]
        tower = self._modules.visual
        patch_size = tower.config.patch_size
        grid = [[1, pixels.shape[1] // patch_size, pixels.shape[2] // patch_size]]
        patches = _cut_into_patches(pixels, tower.config)
        return tower(patches, grid_thw=upload(np.array(grid), pixels.device)).pooler_output


def _cut_into_patches(pixels: Tensor, config: Any) -> Tensor:
    """Give each patch of pixels[3, H, W] a row. The patches of a token are adjacent.

    The tower is also meant for video, so a row holds the same patch once for each frame.
    """
    token_shape = (-1, config.spatial_merge_size, config.patch_size)
    cut = pixels.unflatten(2, token_shape).unflatten(1, token_shape)
    patches = cut.permute(1, 4, 2, 5, 0, 3, 6).flatten(0, 3)  # [patches, 3, size, size]
    return patches[:, :, None].expand(-1, -1, config.temporal_patch_size, -1, -1).flatten(1)


def _build_modules(raw_config: dict[str, Any], device: torch.device) -> nn.ModuleDict:
    """Build the tower without its weights, under the names that checkpoints give its parts.

    transformers' own loaders would change the default dtype of the whole process for a while.
    """
    import transformers  # it takes seconds, and a worker needs it for nothing else

    model_type = raw_config["model_type"]
    config: Any = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(raw_config))
    config.vision_config._attn_implementation = "sdpa"
    tower_class: Any = transformers.MODEL_MAPPING[type(config.vision_config)]
    with torch.device("meta"):
        tower = tower_class(config.vision_config)
        modules = nn.ModuleDict({"visual": tower})
        if model_type == "gemma3":
            from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

            projector = Gemma3MultiModalProjector(config)
            modules = nn.ModuleDict({"vision_tower": tower, "multi_modal_projector": projector})
    # Buffers, such as RoPE's frequencies, are in no checkpoint.
    for module in tower.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            setattr(module, name, torch.empty_like(buffer, device=device))
        if buffers:
            tower._init_weights(module)
    return modules
