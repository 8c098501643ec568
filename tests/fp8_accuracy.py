"""Measure how much FP8 activations change a model's predictions, by emulation on the CPU.

    python tests/fp8_accuracy.py gsm8k_test.jsonl [--model NAME] [--count 16]

Each line of the file has a `question` and an `answer`. The model reads both, and its prediction at
every token is compared with that of the float32 model. docs/libraries.md has the result.
"""

import argparse
import itertools
import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvspan.kernels import fp8
from support import quantising

BLOCK = 128


def round_activations(_, inputs):
    """Round a linear layer's input as the fp8 kernels do: one scale per token and 128 columns."""
    (x,) = inputs
    groups = [fp8.dequantise(*fp8.quantise(group)) for group in x.split(BLOCK, -1)]
    return torch.cat(groups, -1)


def read_texts(path, count, tokenizer):
    with open(path) as lines:
        problems = [json.loads(line) for line in itertools.islice(lines, count)]
    chats = [
        [
            {"role": "user", "content": problem["question"]},
            {"role": "assistant", "content": problem["answer"]},
        ]
        for problem in problems
    ]
    return [torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats]


def predict(model, texts):
    return [model(ids[None, :-1]).logits[0].log_softmax(-1) for ids in texts]


def report(name, logprobs, reference, texts):
    divergences = []
    agreements = []
    losses = []
    for actual, expected, ids in zip(logprobs, reference, texts, strict=True):
        divergences.append((expected.exp() * (expected - actual)).sum(-1))
        agreements.append(actual.argmax(-1) == expected.argmax(-1))
        losses.append(-actual.gather(1, ids[1:, None]))
    print(
        f"{name:<32}KL {torch.cat(divergences).mean():.4f}   "
        f"same top token {torch.cat(agreements).float().mean():.1%}   "
        f"perplexity {torch.cat(losses).mean().exp():.3f}",
        flush=True,
    )


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--count", type=int, default=16)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    texts = read_texts(arguments.file, arguments.count, tokenizer)
    print(f"{len(texts)} problems, {sum(len(ids) - 1 for ids in texts)} predictions")
    reference = predict(model, texts)
    report("float32", reference, reference, texts)

    # As in published FP8 checkpoints, the embedding and the LM head keep their precision.
    linears = [layer for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)]
    for linear in linears:
        *_, rounded = quantising.fp8(linear.weight, BLOCK, BLOCK)
        linear.weight.copy_(rounded)
    report("FP8 weights", predict(model, texts), reference, texts)
    for linear in linears:
        linear.register_forward_pre_hook(round_activations)
    report("FP8 weights and activations", predict(model, texts), reference, texts)


if __name__ == "__main__":
    main()
