"""Prefill in a transformers subprocess, and decode from its cache in kvspan.

    python examples/import_from_transformers.py [GEMMA_3_MODEL]

With no model given, it makes a small Gemma 3 with random weights.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

PROMPT = list(range(10, 210))
NEW_TOKENS = 12


def produce(model_name: str, file: str) -> None:
    """The producer knows nothing of kvspan. It saves its cache, and its own answer to compare."""
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    with torch.no_grad():
        cache = DynamicCache()  # given no config, it keeps all tokens of the sliding layers too
        logits = model(torch.tensor([PROMPT]), cache=cache).logits
        # [layers, key or value, KV heads, tokens, head size]
        kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
        best = []
        for _ in range(NEW_TOKENS):
            best.append(logits[0, -1].log_softmax(-1).max(-1))
            logits = model(best[-1].indices.view(1, 1), cache=cache).logits
    logprobs, tokens = (torch.stack(column) for column in zip(*best, strict=True))
    save_file({"kv": kv, "tokens": tokens, "logprobs": logprobs}, file)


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
        model = sys.argv[1] if sys.argv[1:] else make_model(Path(scratch, "model"))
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
    sys.exit(answer.token_ids != produced["tokens"].tolist() or bool(error > 2e-3))


if __name__ == "__main__":
    produce(*sys.argv[2:]) if sys.argv[1:2] == ["--produce"] else main()
