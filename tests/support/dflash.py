"""Tiny seeded DFlash drafts in the published format, and what two references make of them.

transformers has the DFlash architecture under other tensor names, and is run by the tests. Only
NVIDIA's nemo-automodel has DFlash 2. It is no test dependency, so its outputs are recorded in
`dflash-nemo.json`. They were made from version 0.7.0, with transformers 5.27, by:

    pip download --no-deps nemo-automodel==0.7.0 && unzip nemo_automodel-*.whl -d FOLDER
    PYTHONPATH=..:tests python -m support.dflash FOLDER
"""

import functools
import importlib
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support import SUPPORT, zoo

RECORDING = SUPPORT / "dflash-nemo.json"
PROMPT = [(index * index * 7 + 3) % 500 for index in range(29)]
ANSWER_LENGTH = 14
BLOCK_SIZE = 6
MASK_TOKEN = 509
TOP_K = 4

_WINDOWED = {
    "layer_types": [zoo.SLIDING, zoo.FULL],
    "use_sliding_window": True,
    "sliding_window": 20,
}
_CAPPED = {"output_multiplier": 1.5, "final_logit_softcapping": 4.0, "input_embedding_scale": 2.0}
_DFLASH2 = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 16,
    "selector_top_k": TOP_K,
}
# For each kind of draft: its top-level config keys, and those of its `dflash_config`.
KINDS = {
    "plain": ({"block_size": BLOCK_SIZE}, {}),
    "causal window": (_WINDOWED, {"block_size": BLOCK_SIZE}),
    "capped": (_WINDOWED | {"is_causal": False}, _CAPPED | {"block_size": BLOCK_SIZE}),
    "dflash2": (
        _WINDOWED
        | {"architectures": ["DFlash2DraftModel"], "is_causal": False}
        | {"layer_types": [zoo.SLIDING] * 2},
        _DFLASH2 | {"block_size": BLOCK_SIZE, "target_layer_ids": [0, 1]},
    ),
}
RECORDED = [("llama", "capped"), ("qwen3_5_text", "dflash2"), ("glm5_next", "dflash2")]


def configure(kind):
    top_level, options = KINDS[kind]
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 96,
        "head_dim": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "num_target_layers": 3,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000.0,
        "layer_types": [zoo.FULL] * 2,
        "dflash_config": {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 2]} | options,
    } | top_level


def _list_shapes(kind):
    shapes = {"fc.weight": (64, 128), "hidden_norm.weight": (64,), "norm.weight": (64,)}
    layer = {
        "input_layernorm.weight": (64,),
        "post_attention_layernorm.weight": (64,),
        "self_attn.q_proj.weight": (64, 64),
        "self_attn.k_proj.weight": (16, 64),
        "self_attn.v_proj.weight": (16, 64),
        "self_attn.o_proj.weight": (64, 64),
        "self_attn.q_norm.weight": (16,),
        "self_attn.k_norm.weight": (16,),
        "mlp.gate_proj.weight": (96, 64),
        "mlp.up_proj.weight": (96, 64),
        "mlp.down_proj.weight": (64, 96),
    }
    if kind == "dflash2":
        for branch in ("attention", "mlp"):
            layer[f"{branch}_conv.base_kernel"] = (2, 2, 64)
            layer[f"{branch}_conv.kernel_projection.weight"] = (16, 64)
        shapes["candidate_selector.hidden_projection.weight"] = (16, 64)
        shapes["candidate_selector.predecessor_codebook"] = (512, 16)
        shapes["candidate_selector.successor_codebook"] = (512, 16)
    return shapes | {f"layers.{i}.{name}": layer[name] for i in range(2) for name in layer}


def write(kind, folder, seed=0, **overrides):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in sorted(_list_shapes(kind).items()):
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            tensors[name] = 1 + noise * 0.2
        else:
            tensors[name] = noise * (shape[-1] ** -0.5 if name.endswith("weight") else 0.5)
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(configure(kind) | overrides))
    return Path(folder)


@functools.cache
def tiny(kind):
    return write(kind, zoo.make_folder("dflash"))


_target = functools.cache(zoo.build)


@torch.no_grad()
def _read_context(family, kind, tokens):
    """Return the outputs of the target's tapped layers. GLM's residual streams are averaged."""
    target = _target(family)
    outputs = []

    def keep(module, inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        outputs.append(hidden.mean(2) if hidden.ndim == 4 else hidden)

    layers = target.get_decoder().layers
    tapped = configure(kind)["dflash_config"]["target_layer_ids"]
    hooks = [layers[index].register_forward_hook(keep) for index in tapped]
    target(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.cat(outputs, -1)


@functools.cache
def _transformers_draft(kind):
    from transformers import AutoConfig, AutoModel

    keys = ("hidden_size", "intermediate_size", "head_dim", "rms_norm_eps", "layer_types")
    sizes = {k: v for k, v in configure(kind).items() if k in keys or k.startswith("num_")}
    config = AutoConfig.for_model(
        "muse_glimmer_assistant",
        target_layer_ids=[0, 2],
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0},
        **sizes,
    )
    model = AutoModel.from_config(config, attn_implementation="eager", dtype=torch.float32)
    tensors = load_file(tiny(kind) / "model.safetensors")
    tensors["encoder.fc.weight"] = tensors.pop("fc.weight")
    tensors["encoder.output_norm_enc.weight"] = tensors.pop("hidden_norm.weight")
    model.load_state_dict(tensors)
    return model.eval()


@torch.no_grad()
def transformers_logits(family, kind, text, block_size=BLOCK_SIZE):
    """Return the logits of each mask in the block that begins with the last token of `text`."""
    target = _target(family)
    block = torch.tensor([[text[-1]] + [MASK_TOKEN] * (block_size - 1)])
    positions = torch.arange(len(text) - 1 + block_size)
    distances = positions[-block_size:, None] - positions
    is_hidden = (distances < 0) | (distances >= _WINDOWED["sliding_window"])
    causal_window = torch.zeros(1, 1, *distances.shape).masked_fill(is_hidden, -torch.inf)
    hidden = _transformers_draft(kind)(
        noise_embeds=target.get_input_embeddings()(block),
        context_hidden_states=_read_context(family, kind, text[:-1]),
        attention_mask={zoo.FULL: None, zoo.SLIDING: causal_window},
        use_cache=False,
    ).last_hidden_state
    return target.lm_head(hidden[0, 1:])


def recorded(family, kind):
    """Return the target's greedy text, and by each length of it, nemo's best tokens and scores."""
    return json.loads(RECORDING.read_text())[f"{family} {kind}"]


def _import_nemo(folder):
    """Import nemo's two draft modules, without the packages and the trainer around them."""
    package = "nemo_automodel.components.speculative.dflash"
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [str(Path(folder, *package.split(".")))]
    sys.modules[f"{package}.target"] = types.SimpleNamespace(resolve_text_config=None)
    return importlib.import_module(f"{package}.draft_qwen3_dflash2")


@torch.no_grad()
def _record(nemo, family, kind):
    from transformers import Qwen3Config

    draft_class = nemo.Qwen3DFlash2DraftModel if kind == "dflash2" else nemo.Qwen3DFlashDraftModel
    draft = draft_class(Qwen3Config(**configure(kind), attn_implementation="eager")).eval()
    draft.load_state_dict(load_file(tiny(kind) / "model.safetensors"))
    target = _target(family)
    text = list(PROMPT)
    blocks = {}
    for _ in range(ANSWER_LENGTH):
        text.append(int(target(torch.tensor([text]), use_cache=False).logits[0, -1].argmax()))
        block = torch.tensor([[text[-1]] + [MASK_TOKEN] * (BLOCK_SIZE - 1)])
        hidden = draft(
            position_ids=torch.arange(len(text) - 1 + BLOCK_SIZE)[None],
            noise_embedding=draft.embed_noise_block(target, block),
            target_hidden=_read_context(family, kind, text[:-1]),
        )[:, 1:]
        logits = draft.compute_logits(hidden, target.lm_head)
        scores, tokens = logits.topk(TOP_K)
        if kind == "dflash2":
            path, _, _ = draft.candidate_selector.walk(hidden, logits, block[:, 0], temperature=0)
            previous = torch.cat([block[:, :1], path[:, :-1]], 1)
            scores = draft.candidate_selector.pair_scores(hidden, scores, tokens, previous)
        rounded = scores[0].double().round(decimals=5)
        blocks[len(text)] = {"tokens": tokens[0].tolist(), "scores": rounded.tolist()}
    return {"text": text, "blocks": blocks}


if __name__ == "__main__":
    module = _import_nemo(sys.argv[1])
    cases = {f"{family} {kind}": _record(module, family, kind) for family, kind in RECORDED}
    RECORDING.write_text(json.dumps(cases, separators=(",", ":")) + "\n")
