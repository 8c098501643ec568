"""The simulated model. Its KV for a position is a digest of all the tokens up to there."""

from types import SimpleNamespace

from kvspan.cache.spec import KVCacheSpec, TensorSpec

STOP = 3  # the other tokens are 0, 1 and 2, so that n-gram drafts are often right
VOCAB_SIZE = 4
FAMILIES = ("dense", "window", "hybrid", "large state")

_KV = (TensorSpec("kv", 2, ("value",), (16,), "float32"),)
_LATENT = (TensorSpec("latent", 1, ("value",), (16,), "float32"),)


def describe_model(family):
    """Return a stand-in for a family's ModelSource."""
    # A large state takes more than a quarter of the smallest staging.
    state_width = 5 << 10 if family == "large state" else 64
    state_tensors = (TensorSpec("state", 1, ("value",), (state_width,), "float32"),)
    full = KVCacheSpec("full", _KV)
    window = KVCacheSpec("sliding", _KV, "sliding", 24)
    state = KVCacheSpec("state", state_tensors, "recurrent")
    layers = {
        "dense": (full, KVCacheSpec("latent", _LATENT), full),
        "window": (window, full, window),
        "hybrid": (state, window, full),
        "large state": (state, full, state),
    }[family]
    return SimpleNamespace(
        folder=None,
        fingerprint=family,
        digest=family,
        dtype="float32",
        vision=None,
        caches=tuple((layer,) for layer in layers),
        spec=SimpleNamespace(layers=layers, hidden_size=16, vocab_size=VOCAB_SIZE),
    )


def extend_digest(digest, token):
    return ((digest ^ (digest >> 17)) * 0x9E3779B97F4A7C15 + token + 1) % ((1 << 47) - 115)


def sample(digest, sampling):
    noise = extend_digest(extend_digest(digest, sampling.seed), sampling.choice)
    noise = extend_digest(noise, 0) >> 8
    return STOP if noise % 61 == 0 else noise % STOP


def logprob(digest):
    """Return a logprob that gives away any wrong token in the context."""
    return -float(digest)


def digest_prefixes(tokens):
    digests = []
    digest = 0
    for token in tokens:
        digest = extend_digest(digest, token)
        digests.append(digest)
    return digests


def spell(token):
    return "abc."[token]


def expected_answer(prompt, sampling, stop_strings):
    """Return the (token, logprob) pairs of the one right answer."""
    digest = digest_prefixes(prompt)[-1]
    answer = []
    text = ""
    while len(answer) < sampling.max_tokens:
        token = sample(digest, sampling)
        answer.append((token, logprob(digest)))
        text += spell(token)
        if token in sampling.stop_token_ids or text.endswith(stop_strings):
            break
        digest = extend_digest(digest, token)
    return answer


class SimulatedTokenizer:
    def text_bytes(self, token):
        return spell(token).encode()
