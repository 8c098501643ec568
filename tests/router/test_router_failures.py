"""Workers that die, freeze or talk nonsense, behind a real router."""

import time

import pytest
from msgspec.structs import replace

from kvspan.core.messages import Token, Update
from kvspan.router.dispatch import connection
from kvspan.router.dispatch.poison import MAX_STRIKES, Suspicion
from support.scripted import EOS, assert_unavailable, deploy, healthy, ids, wait_until

BEAT = 0.1
LONG = list(range(500, 540))


@pytest.fixture
def fast_heartbeats(monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", BEAT)


def tokens_of(stream):
    return [token for reply in stream for token in reply.token_ids]


def read_tokens(stream, count):
    replies = []
    while len(tokens_of(replies)) < count:
        replies.append(next(stream))
    return replies


def test_a_stream_goes_on_with_its_seed_and_a_half_matched_stop_string():
    with deploy(prefill=0, decode=2) as served:
        first, second = served.decodes
        first.script = ids("one two three")
        second.script = ids("one two three four five")
        options = dict(stop="three four", temperature=0.7, frequency_penalty=0.5, cache_salt="s")
        stream = served.client.generate("Hi", **options)
        replies = read_tokens(stream, 3)
        served.kill(first)
        replies += stream
        assert "".join(reply.text for reply in replies) == "one two "
        assert tokens_of(replies) == ids("one two three four")
        assert (replies[-1].finish_reason, replies[-1].trace.decode_worker) == ("stop", "decode-1")
        before = first.submitted()
        after = second.submitted()
        assert after.id != before.id
        assert after == replace(before, id=after.id, output_tokens=first.script, hints=after.hints)
        assert second.aborted() == after.id
        assert served.dispatcher.recoveries["answer_resumed"] == 1


def test_each_choice_keeps_its_number_and_prompt_logprobs_are_computed_once():
    with deploy(prefill=0) as served:
        served.decode.script = LONG[:2]
        body = {"prompt": [[5, 6], [7, 8]], "n": 2, "echo": True, "logprobs": 0, "max_tokens": 5}
        http = served.send("/v1/completions", body)
        before = [served.decode.submitted() for _ in range(4)]
        wait_until(lambda: served.dispatcher.num_queued == 0)
        successor = served.add("decode", 0)
        successor.script = LONG
        served.run(served.router.attach([successor.peer]))
        assert http.getresponse().status == 200
        http.close()
        for old, new in zip(before, [successor.submitted() for _ in before], strict=True):
            assert old.sampling.prompt_logprobs and new.prompt == old.prompt
            assert new.sampling == replace(old.sampling, prompt_logprobs=False)
        assert served.states() == {"decode-0": "ready"}


def test_a_frozen_prefill_worker_is_left_out_until_it_thaws(fast_heartbeats):
    with deploy(prefill=2) as served:
        decode = served.decode
        stream = served.client.generate("Hi")
        stuck = decode.submitted()
        frozen = served.prefills[stuck.prefill.replica]
        frozen.frozen = True
        assert decode.aborted() == stuck.id
        again = decode.submitted()
        assert again.prefill not in (None, frozen.peer) and not again.fallback_prefills
        served.tell(decode, Update([Token(stuck.id, 500), Token(again.id, EOS, finish="stop")]))
        assert tokens_of(stream) == [EOS], "a token of the abandoned attempt must not count"

        time.sleep(10 * BEAT)  # it answers Report all along, as rank 0 would
        assert served.states()[frozen.peer.name] == "unresponsive" and healthy(served)
        assert list(served.router.unresponsive()) == [frozen.peer.name]
        frozen.frozen = False
        wait_until(lambda: set(served.states().values()) == {"ready"})
        assert not served.router.unresponsive()
        counts = served.dispatcher.recoveries
        assert (counts["worker_lost"], counts["worker_reconnected"]) == (1, 1)


def test_a_stalled_router_blames_no_worker(fast_heartbeats):
    async def stall():
        time.sleep(10 * BEAT)

    with deploy() as served:
        served.run(stall())
        time.sleep(2 * BEAT)
        assert served.dispatcher.recoveries["worker_lost"] == 0


def test_prefill_stands_in_and_then_requests_wait_for_any_worker():
    with deploy() as served:
        (prefill,) = served.prefills
        served.decode.script = LONG[:3]
        prefill.script = LONG[:6]
        stream = served.client.generate("Hi", max_tokens=9)
        replies = read_tokens(stream, 3)
        served.kill(served.decode)
        replies += read_tokens(stream, 3)
        assert prefill.submitted().prefill is None and healthy(served)

        served.kill(prefill)
        wait_until(lambda: served.dispatcher.problem)
        assert not healthy(served)
        late = served.client.generate("Hi", max_tokens=2)
        abandoned = served.client.generate("Hi", max_tokens=2)
        wait_until(lambda: served.dispatcher.num_queued == 2)
        assert served.client.abort(abandoned.request_id)
        assert [reply.finish_reason for reply in abandoned] == ["abort"]
        successor = served.add("decode", 0)
        successor.script = LONG
        served.run(served.router.attach([successor.peer]))
        assert tokens_of([*replies, *stream]) == LONG[:9] and tokens_of(late) == LONG[:2]
        assert healthy(served) and served.states() == {"prefill-0": "dead", "decode-0": "ready"}


def test_the_wait_for_a_worker_is_bounded():
    with deploy(prefill=0, failover_seconds=0.1) as served:
        stream = served.client.generate("Hi", n=2)
        served.decode.submitted()
        served.kill(served.decode)
        assert_unavailable(stream, "no worker is available")
        assert served.call("/v1/completions", {"prompt": "Hi"})[0] == 503
        assert served.metric("kvspan_requests_total", outcome="failed") == 1
        assert served.dispatcher.num_queued == 0


@pytest.mark.parametrize("workers, n", [(1, 1), (3, 1), (2, 8)])
def test_a_request_that_kills_workers_fails_alone(fast_heartbeats, workers, n):
    poison = [666]
    stalled = {}

    def script(submit):
        """A neighbour gets no token until two workers have died, so it may become a suspect."""
        if served.dispatcher.recoveries["worker_lost"] >= 2:
            return LONG
        stalled[submit.id] = submit
        return []

    async def answer_stalled_requests():
        for worker in served.decodes:
            for submit_id in worker.running & stalled.keys():
                worker.answer(stalled[submit_id])

    with deploy(prefill=0, decode=workers) as served:
        for worker in served.decodes:
            worker.script = script
            worker.fatal = lambda submit: submit.prompt.tokens == poison
        neighbours = [served.client.generate([5, n], max_tokens=40) for n in range(6)]
        wait_until(lambda: served.dispatcher.num_queued == 6)
        fatal = served.client.generate(poison, n=n)
        assert_unavailable(fatal, "keep failing on this request")
        served.run(answer_stalled_requests())
        assert [tokens_of(stream) for stream in neighbours] == [LONG] * 6
        counts = served.dispatcher.recoveries
        assert counts["request_given_up"] == 1 and counts["worker_lost"] <= 4 * min(workers, n)


def test_an_answer_that_kills_a_worker_every_so_often_fails_too():
    suspicion = Suspicion()
    length = 0
    losses = 0
    while suspicion.num_strikes < MAX_STRIKES:
        for _ in range(100):
            length += 1
            suspicion.clear_on_progress(length)
        suspicion.record_loss(length)
        losses += 1
    assert losses == 9


def test_a_node_that_takes_many_workers_with_it_costs_no_request(fast_heartbeats):
    with deploy(prefill=0, decode=7) as served:
        *doomed, survivor = served.decodes
        survivor.script = LONG
        for worker in doomed:
            worker.frozen = True
            time.sleep(BEAT * 0.7)  # so that they are found dead one after another
        streams = [served.client.generate([5, n], max_tokens=40) for n in range(14)]
        assert [tokens_of(stream) for stream in streams] == [LONG] * 14


@pytest.mark.parametrize("token", ["five", -1])
def test_a_worker_that_talks_nonsense_is_dropped(token):
    with deploy(prefill=0, decode=2) as served:
        first, second = served.decodes
        second.script = LONG
        stream = served.client.generate("Hi", max_tokens=3)
        served.tell(first, Update([Token(first.submitted().id, token)]))
        assert tokens_of(stream) == LONG[:3]
