"""How answers end: stop strings, hang-ups and failures."""

import asyncio
import json

import grpc
import openai
import pytest

from kvspan.core.messages import Failure, Token, Update
from kvspan.router.client import AsyncClient
from support import openai_fixture
from support.openai_fixture import complete
from support.scripted import ids, read

deployment = openai_fixture.deployment
served = openai_fixture.served


def test_a_stop_string_is_held_back_and_aborts_at_the_worker(served):
    served.decode.script = []
    stream = complete(served, stop="two three", stream=True)
    submit = served.decode.submitted()
    for word, released in [(" two", " "), (" four", "two four"), (" two", " "), (" three", "")]:
        served.tell(served.decode, Update([Token(submit.id, *ids(word))]))
        (part,) = next(stream).choices
        assert part.text == released
    assert part.finish_reason == "stop" and list(stream) == []
    assert served.decode.aborted() == submit.id


def test_stop_strings_wait_for_min_tokens(served):
    served.decode.script = ids("a, b, c, d")
    reply = complete(served, stop=[","], extra={"min_tokens": 2})
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("a, b", 4)


def test_held_text_is_released_at_the_end(served):
    served.decode.script = ids("one two three")
    (choice,) = complete(served, max_tokens=2, stop="two three").choices
    assert (choice.text, choice.finish_reason) == ("one two", "length")
    (choice,) = complete(served, stop="two four", extra={"stop_token_ids": ids(" three")}).choices
    assert (choice.text, choice.finish_reason) == ("one two", "stop")


def test_tokens_that_wait_go_out_together_and_infinity_stays_json(served):
    served.decode.script = []
    stream = complete(served, logprobs=0, stream=True)
    request = served.decode.submitted().id
    tokens = [Token(request, 50, -1.0, []), Token(request, 51, float("-inf"), [], "length")]
    served.tell(served.decode, Update(tokens))
    (chunk,) = stream
    assert chunk.choices[0].logprobs.token_logprobs == [-1.0, -9999.0]


@pytest.mark.parametrize("queued", [True, False])
@pytest.mark.parametrize("how", ["whole", "streamed", "grpc", "async grpc"])
def test_a_hang_up_aborts_every_choice(served, how, queued):
    served.decode.script = [] if queued else ids("one two")

    def submitted():
        return {served.decode.submitted().id for _ in range(2)}

    async def hang_up():
        async with AsyncClient(served.address) as client:
            async with client.generate("Hi", n=2) as stream:
                running = await asyncio.to_thread(submitted)
            assert [reply async for reply in stream] == []
            assert {await asyncio.to_thread(served.decode.aborted) for _ in running} == running

    if how == "async grpc":
        asyncio.run(hang_up())
        return
    if how == "grpc":
        connection = served.client.generate("Hi", n=2)
    else:
        body = {"prompt": "Hi", "n": 2, "stream": how == "streamed"}
        connection = served.send("/v1/completions", body)
    running = submitted()
    connection.close()
    assert {served.decode.aborted() for _ in running} == running


def test_a_failure_is_never_a_short_answer(served):
    served.decode.script = ids("one")

    def fail():
        served.tell(served.decode, Update(failures=[Failure(served.decode.submitted().id, "oops")]))

    connection = served.send("/v1/completions", {"prompt": "Hi", "n": 2})
    fail()
    status, text = read(connection)
    assert (status, json.loads(text)["error"]["message"]) == (503, "decode-0: oops")
    assert served.decode.submitted().id in {served.decode.aborted(), served.decode.aborted()}

    stream = complete(served, stream=True)
    fail()
    assert next(stream).choices[0].text == "one"
    with pytest.raises(openai.APIError, match="oops"):
        next(stream)

    stream = served.client.generate("Hi")
    fail()
    assert next(stream).text == "one"
    with pytest.raises(grpc.RpcError, match="oops") as caught:
        next(stream)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
