"""Fixtures that give a test module one scripted deployment, and OpenAI client calls to it."""

import pytest

from support.scripted import EOS, MODEL, deploy, ids, wait_until

TEXT = " Ça va 🦜, 你好 𓀀!"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def deployment():
    with deploy() as deployment:
        yield deployment


@pytest.fixture
def served(deployment):
    """The deployment, scripted to answer TEXT. The test must leave no request running."""
    deployment.decode.reset()
    deployment.decode.script = [*ids(TEXT), EOS]
    yield deployment
    wait_until(lambda: deployment.metric("kvspan_requests_in_flight") == 0)
    wait_until(lambda: not deployment.decode.running)


def complete(served, prompt="Hi", max_tokens=100, extra=None, **options):
    return served.openai.completions.create(
        model=MODEL, prompt=prompt, max_tokens=max_tokens, extra_body=extra, **options
    )


def chat(served, messages=HELLO, extra=None, **options):
    return served.openai.chat.completions.create(
        model=MODEL, messages=messages, extra_body=extra, **options
    )
