"""Prefill in a transformers subprocess, and decode from its cache in kvspan.

    python examples/import_from_transformers.py [GEMMA_3_MODEL]

If no model is given, the script makes a small Gemma 3 with random weights.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

PROMPT = list(range(10, 210))
NEW_TOKENS = 12
LOGPROB_TOLERANCE = 2e-3


def produce(model_name: str, file: str) -> None:
    """Save the prompt's KV cache, and a greedy answer to compare with. This uses no kvspan."""
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    with torch.no_grad():
        # Without a config, the cache keeps every token even for sliding-window layers.
        cache = DynamicCache()
        logits = model(torch.tensor([PROMPT]), cache=cache).logits
        # [layers, key or value, KV heads, tokens, head size]
        kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
        tokens = []
        logprobs = []
        for _ in range(NEW_TOKENS):
            logprob, token = logits[0, -1].log_softmax(-1).max(-1)
            tokens.append(token)
            logprobs.append(logprob)
            logits = model(token.view(1, 1), cache=cache).logits
    save_file({"kv": kv, "tokens": torch.stack(tokens), "logprobs": torch.stack(logprobs)}, file)


def make_model(folder: Path) -> str:
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    torch.manual_seed(0)
    config = Gemma3TextConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=6,  # five sliding, one full
        head_dim=32,
        sliding_window=32,
        initializer_range=0.2,
        tie_word_embeddings=False,
    )
    Gemma3ForCausalLM(config).save_pretrained(folder)
    return str(folder)


def main() -> None:
    import kvspan

    with tempfile.TemporaryDirectory() as scratch:
        model = sys.argv[1] if len(sys.argv) > 1 else make_model(Path(scratch, "model"))
        file = f"{scratch}/cache.safetensors"
        subprocess.run([sys.executable, __file__, "--produce", model, file], check=True)
        produced = load_file(file)
        with kvspan.Engine(model, dtype="float32", max_model_len=256) as engine:
            answer = kvspan.import_dense(engine, PROMPT, produced["kv"], max_tokens=NEW_TOKENS)

    error = (torch.tensor(answer.logprobs) - produced["logprobs"]).abs().max()
    print("dense tensor:  ", list(produced["kv"].shape))
    print("bytes imported:", answer.imported_bytes)
    print("kvspan:        ", answer.token_ids)
    print("transformers:  ", produced["tokens"].tolist())
    print(f"largest difference in logprob: {error:.1e}")
    if answer.token_ids != produced["tokens"].tolist() or error > LOGPROB_TOLERANCE:
        sys.exit(1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--produce"]:
        produce(model_name=sys.argv[2], file=sys.argv[3])
    else:
        main()
