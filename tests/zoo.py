"""Tiny seeded checkpoints of the real architectures, and transformers' verdict on an answer.

Freshly initialised models hardly look at their cache, so a damaged one would go unnoticed. These
have weights at a scale where every layer counts.
"""

import atexit
import copy
import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FULL, SLIDING = "full_attention", "sliding_attention"

BASE = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 24},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 24,
        "layer_types": [SLIDING, FULL, SLIDING],
    },
}


def configure(family, **overrides):
    """A family's tiny config. Its pattern of layers repeats to fill `num_hidden_layers`."""
    from transformers import AutoConfig

    options = copy.deepcopy(BASE | FAMILIES.get(family, {}) | overrides)
    if "layer_types" in overrides and "num_hidden_layers" not in overrides:
        options["num_hidden_layers"] = len(overrides["layer_types"])
    layers = options["num_hidden_layers"]
    for key in options:
        if key.endswith("_types"):
            options[key] = (options[key] * layers)[:layers]
    return AutoConfig.for_model(family, **options)


@torch.no_grad()
def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in sorted(model.state_dict().items()):
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5)
        elif name.endswith("bias"):
            tensor.copy_(noise * 0.2)
        else:  # a norm's gain, which some families store less one
            tensor.add_(noise * 0.2)
    return model.eval()


def write(family, folder, seed=0, tokenizer=False, **overrides):
    """Save a float32 checkpoint. `family` is a model type; `overrides` change its config."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if tokenizer:
        AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        overrides = {"vocab_size": 49152} | overrides
    with torch.random.fork_rng():
        model = AutoModelForCausalLM.from_config(configure(family, **overrides))
    randomise(model.float(), seed).save_pretrained(folder)
    return Path(folder)


def tiny(family, **options):
    """`write`, once per process. The folder is shared: copy it before changing it."""
    return _tiny(family, json.dumps(options, sort_keys=True))


@functools.cache
def _tiny(family, options):
    folder = tempfile.mkdtemp(prefix=f"kvspan-{family}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write(family, folder, **json.loads(options))


@functools.lru_cache(maxsize=8)
def _reference(folder):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    multimodal = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    loader = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    model, report = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model.eval()


@torch.no_grad()
def reference_logprobs(folder, ids):
    """transformers' float32 [len(ids), vocabulary], for the token that follows each of `ids`."""
    logits = _reference(str(folder))(torch.tensor([list(ids)]), use_cache=False).logits
    return logits[0].float().log_softmax(-1)


def judge(folder, prompt, tokens, logprobs, tolerance=2e-3):
    """Assert that each token is transformers' greedy choice, or ties with it, at its logprob."""
    assert len(tokens) == len(logprobs) > 0
    expected = reference_logprobs(folder, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    for index, (token, logprob, row) in enumerate(zip(tokens, logprobs, expected, strict=True)):
        wanted, best = float(row[token]), float(row.max())
        where = f"token {index} after a prompt of {len(prompt)}"
        assert best - wanted <= tolerance, f"{where} is {token}, not {int(row.argmax())}"
        assert abs(logprob - wanted) <= tolerance, f"{where} has logprob {logprob}, not {wanted}"
