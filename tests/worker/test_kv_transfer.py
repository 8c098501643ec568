"""Prefill on one worker and decode on another, over real NIXL, judged by transformers."""

import asyncio
import threading
from concurrent.futures import Future

import grpc
import pytest
import torch

from kvspan.core import wire
from kvspan.core.messages import Peer
from kvspan.transfer.protocol import Deadlines
from kvspan.transfer.remote import RemoteReader
from support import zoo
from support.workers import in_loop, node, pair, tokens, until

EDGE_LENGTHS = [1, 2, 3, 15, 16, 17, 23, 24, 25, 47, 48, 49, 64, 65, 66, 200]


@pytest.mark.parametrize("family", zoo.FAMILIES)
@in_loop
async def test_every_family_crosses_between_block_sizes(family):
    async with pair(zoo.tiny(family), {"block_size": 16}, {"block_size": 48}) as (prefill, decode):
        await decode.check([tokens(length) for length in EDGE_LENGTHS], 30, via=prefill)
        assert decode.counters.prefill_tokens == len(EDGE_LENGTHS)
        assert prefill.counters.prefill_tokens == sum(EDGE_LENGTHS) - len(EDGE_LENGTHS)
        await prefill.idle()
        await decode.idle()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@in_loop
async def test_a_transfer_changes_no_bit_of_the_answer(dtype):
    folder = zoo.tiny("gemma3_text")
    async with pair(folder, {"block_size": 32}, dtype=dtype, kernels="c") as (prefill, decode):
        local = await decode.ask(tokens(150))
        remote = await decode.ask(tokens(150), via=prefill, request={"salt": "afresh"})
        assert (local.trace.transport, remote.trace.transport) == (None, "nixl")
        assert (local.tokens, local.logprobs) == (remote.tokens, remote.logprobs)


@in_loop
async def test_backends_may_differ():
    folder = zoo.tiny("gemma3_text")
    async with pair(folder, {"kernels": "torch"}, {"kernels": "c"}) as (first, second):
        await second.check([tokens(100)], via=first)
        await first.check([tokens(100, 1)], via=second)
        assert first.counters.transfers == second.counters.transfers == 1


@in_loop
async def test_sliding_layers_send_their_window_only():
    row_bytes = 2 * 2 * 32 * 4  # key and value, heads, head size, float32
    async with pair(zoo.tiny("gemma3_text")) as (prefill, decode):
        (call,) = await decode.check([tokens(400)], via=prefill)
        assert call.trace.group_bytes == {"sliding": 2 * 23 * row_bytes, "full": 399 * row_bytes}
        assert decode.counters.transfer_bytes == (2 * 23 + 399) * row_bytes


@in_loop
async def test_spans_stream_through_staging_that_is_far_smaller():
    async with pair(zoo.tiny("qwen3"), staging="64KiB") as (prefill, decode):
        await decode.check([tokens(300, seed) for seed in range(4)], via=prefill)
        assert decode.counters.transfer_bytes > 20 * (64 << 10)
        assert decode.counters.transfers == 4


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@in_loop
async def test_a_preempted_request_goes_back_through_prefill(family):
    small = {"cache_size": "400KiB", "max_model_len": 200, "staging": "64KiB"}
    async with pair(zoo.tiny(family), **small) as (prefill, decode):
        calls = await decode.check([tokens(40, seed) for seed in range(12)], 150, via=prefill)
        assert decode.counters.preemptions > 0
        assert [call.request.cached_tokens for call in calls] == [0] * 12
        assert decode.counters.transfer_failures == 0
        assert decode.counters.transfers > 12
        # Decode computes only a prompt's last token at each admission. A request may also resume
        # from decode's own cache.
        assert decode.counters.prefill_tokens <= 12 + decode.counters.preemptions
        await prefill.idle()
        await decode.idle()


@in_loop
async def test_a_preemption_changes_no_bit_even_if_prefill_rounds_differently():
    small = {"cache_size": "400KiB", "max_model_len": 200, "kernels": "c"}
    async with pair(zoo.tiny("llama"), {"kv_dtype": "fp8"}, **small) as (prefill, decode):
        alone = await decode.ask(tokens(40), 150, via=prefill)
        salts = [{"salt": salt} for salt in "abcdef"]
        calls = [decode.ask(tokens(40), 150, via=prefill, request=salt) for salt in salts]
        for call in calls:
            assert (await call).logprobs == alone.logprobs
        assert decode.counters.preemptions > 0


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@in_loop
async def test_only_a_small_chunk_waits_for_the_end_of_a_long_prompt(family, monkeypatch):
    cuts = []
    offer = RemoteReader.offer

    async def record_cuts(reader):
        manifest, num_senders = await offer(reader)
        cuts.extend(chunk.cut for chunk in manifest.chunks)
        return manifest, num_senders

    monkeypatch.setattr(RemoteReader, "offer", record_cuts)
    sizes = {"max_model_len": 2048, "max_batch_tokens": 512}
    async with pair(zoo.tiny(family), {}, {"tp": 4, "dcp": 2}, **sizes) as (prefill, decode):
        await decode.check([tokens(2003)], 2, via=prefill)
    assert {1040, 1616, 1904, 2002} <= {cut.stop for cut in cuts}


@in_loop
async def test_a_span_may_be_empty():
    folder = zoo.tiny("llama4_text", no_rope_layer_interval=99)  # every layer sees chunks of 40
    async with pair(folder) as (prefill, decode):
        calls = await decode.check([tokens(length) for length in (41, 81, 82)], via=prefill)
        assert [call.trace.group_bytes["chunked"] > 0 for call in calls] == [False, False, True]


@in_loop
async def test_one_failed_verification_costs_one_transfer(caplog, monkeypatch):
    async with pair(zoo.tiny("llama")) as (prefill, decode):
        with monkeypatch.context() as patch:
            patch.setattr(decode.rank.ops, "verify", lambda *_: 1 / 0)
            await check_recomputed(decode, prefill, caplog, "division by zero")
        await decode.check([tokens(50)], via=prefill)
        assert decode.counters.transfers == 1


@in_loop
async def test_a_hang_up_at_any_moment_frees_both_workers():
    async with pair(zoo.tiny("gemma3_text"), staging="64KiB") as (prefill, decode):
        neighbour = decode.ask(tokens(30), 300, via=prefill)
        for attempt in range(40):
            call = decode.ask(tokens(300, attempt), 100, via=prefill)
            await asyncio.sleep(attempt * 0.002)
            decode.worker.remove(call.request)
        await neighbour
        zoo.judge(decode.folder, neighbour.prompt, neighbour.tokens, neighbour.logprobs)
        await prefill.idle()
        await decode.idle()
        assert decode.counters.transfer_failures == 0


async def check_recomputed(decode, prefill, caplog, cause):
    """Check that a transfer fails for this cause, and that the answer is still right."""
    (call,) = await decode.check([tokens(100)], via=prefill)
    assert call.trace.transport is None
    assert (decode.counters.transfers, decode.counters.transfer_failures) == (0, 1)
    assert cause in caplog.text


@in_loop
async def test_another_model_is_refused(caplog):
    async with (
        node(zoo.tiny("llama", seed=1), transport=True) as prefill,
        node(zoo.tiny("llama"), transport=True) as decode,
    ):
        await check_recomputed(decode, prefill, caplog, "model fingerprint")
        await prefill.idle()


@in_loop
async def test_a_payload_damaged_on_the_way_is_recomputed(caplog, monkeypatch):
    async with pair(zoo.tiny("llama")) as (prefill, decode):
        read = decode.service.transport.read

        def read_damaged(peer, reads):
            prefill.rank.staging.memory[reads[0].remote_offset + 5] ^= 1
            return read(peer, reads)

        monkeypatch.setattr(decode.service.transport, "read", read_damaged)
        await check_recomputed(decode, prefill, caplog, "layer 0 key: wrong checksum")


def hold_reads(monkeypatch, transport):
    """Delay reads until the returned event is set, as a frozen peer would."""
    read = transport.read
    resume = threading.Event()

    def read_late(peer, reads):
        future = Future()
        future.set_running_or_notify_cancel()

        def run():
            resume.wait()
            future.set_result(read(peer, reads).result())

        threading.Thread(target=run, daemon=True).start()
        return future

    monkeypatch.setattr(transport, "read", read_late)
    return resume


@in_loop
async def test_an_expired_lease_frees_the_sender_and_is_never_used(caplog, monkeypatch):
    async with pair(zoo.tiny("llama"), deadlines=Deadlines(lease=0.05)) as (prefill, decode):
        resume = hold_reads(monkeypatch, decode.service.transport)
        await check_recomputed(decode, prefill, caplog, "lease on chunk 0 expired")
        await prefill.idle()
        resume.set()
        await decode.idle()


@in_loop
async def test_a_late_read_lands_in_quarantine(caplog, monkeypatch):
    async with pair(zoo.tiny("llama"), deadlines=Deadlines(read=0.05)) as (prefill, decode):
        resume = hold_reads(monkeypatch, decode.service.transport)
        await check_recomputed(decode, prefill, caplog, "chunk 0 was not read in 0.05 s")
        assert decode.worker.staging_allocator.num_buffers == 1
        before = await decode.pages()
        resume.set()
        await decode.idle()
        assert torch.equal(await decode.pages(), before)


@in_loop
async def test_a_silent_sender_is_given_up(caplog):
    slow = {"deadlines": Deadlines(heartbeat=99)}
    strict = {"deadlines": Deadlines(silence=0.3)}
    async with pair(zoo.tiny("llama"), slow, strict) as (prefill, decode):
        resume = threading.Event()
        prefill.rank.device_queue.submit(resume.wait)
        try:
            await check_recomputed(decode, prefill, caplog, "0.3 s")
        finally:
            resume.set()
        await prefill.idle()


@in_loop
async def test_a_busy_sender_is_waited_for():
    deadlines = Deadlines(heartbeat=0.02, silence=1.5)
    async with pair(zoo.tiny("llama"), deadlines=deadlines) as (prefill, decode):
        busy = threading.Event()
        prefill.rank.device_queue.submit(busy.wait, 2.0)
        (call,) = await decode.check([tokens(100)], via=prefill)
        assert call.trace.transport == "nixl"


@in_loop
async def test_a_sender_that_is_gone_is_replaced_by_computing(caplog):
    async with node(zoo.tiny("llama"), transport=True) as decode:
        async with node(zoo.tiny("llama"), transport=True) as prefill:
            pass
        await check_recomputed(decode, prefill, caplog, "KV transfer from prefill-0")


@in_loop
async def test_a_sender_whose_step_failed_sends_nothing(caplog, monkeypatch):
    async with pair(zoo.tiny("llama")) as (prefill, decode):
        monkeypatch.setattr(prefill.rank.runner, "run", lambda step: 1 / 0)
        await check_recomputed(decode, prefill, caplog, "KV transfer from prefill-0")
        await until(prefill.service.run_task.done)
        assert isinstance(prefill.service.run_task.exception(), ZeroDivisionError)


@in_loop
async def test_a_worker_answers_only_to_the_secret():
    async with node(zoo.tiny("llama")) as worker:
        channel = wire.WorkerChannel(worker.peer.address, "guess")
        for call in (
            channel.report(5),
            channel.exchange().read(),
            channel.stream("Export", Peer).read(),
        ):
            with pytest.raises(grpc.aio.AioRpcError) as refusal:
                await call
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        await channel.close()
