"""Prompts with images on whole workers, judged by transformers' own processors and models."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvspan.cache.keys import TokenChain, sampled_identity
from kvspan.core.errors import ConfigError
from kvspan.core.messages import Failure, PrefixSource, RoutingHints
from kvspan.core.parallel import ParallelConfig
from kvspan.core.prompt import Image, Prompt
from kvspan.models.loading.shard_writer import write_shards
from kvspan.models.loading.source import find_local_copy, open_model
from support import vision, zoo
from support.vision import IMAGE_TOKEN, Example, picture
from support.workers import in_loop, make_config, node, pair, tokens, until

FAMILIES = ["qwen3_5", "gemma3", "glm5_next"]
SMALL_STEPS = {"max_batch_tokens": 20}  # fewer tokens than an image has


def two_images(folder, seed=0):
    """The second image's last token is the hand-over's last. A placeholder is typed before it."""
    between = [*tokens(5), IMAGE_TOKEN, IMAGE_TOKEN]
    tall = picture(seed + 1, width=25, height=70)
    return Example.of(folder, tokens(19), picture(seed), between, tall, tokens(1))


@pytest.mark.parametrize(
    ("family", "sender", "receiver"),
    [
        ("qwen3_5_moe", {"tp": 2, "pp": 2}, {"pp": 2, "block_size": 32}),
        ("gemma3", {"tp": 4, "dcp": 2}, {"pp": 2}),
        ("gemma3", {"pp": 2}, {"tp": 2}),
        ("glm5_next", {"tp": 2, "pp": 2}, {"tp": 2, "dcp": 2}),
    ],
)
@in_loop
async def test_images_cross_chunks_layouts_and_the_hand_over(family, sender, receiver):
    folder = vision.tiny(family)
    async with pair(folder, sender, receiver, **SMALL_STEPS) as (prefill, decode):
        await asyncio.gather(
            two_images(folder).check(decode, via=prefill),
            Example.of(folder, picture(7), tokens(30)).check(decode, via=prefill),
            decode.check([tokens(40)], via=prefill),
        )
        assert (decode.counters.transfers, decode.counters.prefill_tokens) == (3, 3)
        assert [bool(rank.tower and rank.tower.is_loaded) for rank in prefill.ranks][:2] == [1, 0]
        assert not decode.rank.tower.is_loaded
        await prefill.idle()
        await decode.idle()


@pytest.mark.parametrize(("family", "kernels"), [*zip(FAMILIES, ["c", "torch", "c"], strict=True)])
@in_loop
async def test_the_same_picture_hits_and_another_of_its_size_does_not(family, kernels):
    folder = vision.tiny(family)
    async with node(folder, kernels=kernels, checkpoint_interval=16, **SMALL_STEPS) as worker:

        async def count_cached(*parts):
            call = await Example.of(folder, tokens(19), *parts).check(worker, 3)
            return call.trace.cached_tokens

        assert await count_cached(picture(0), tokens(20)) == 0
        assert await count_cached(picture(1), tokens(20)) == 16
        again = Example.of(folder, tokens(19), picture(0), tokens(20))
        assert await count_cached(picture(0), tokens(20)) == len(again.tokens) - 1
        # The last unit that they share ends inside the image.
        (image,) = again.images
        assert image.offset < await count_cached(picture(0), tokens(21)) < image.stop
        (typed,) = await worker.check([again.tokens], 3)
        assert typed.trace.cached_tokens == 16


@pytest.mark.parametrize("family", FAMILIES)
@in_loop
async def test_preempted_and_moved_answers_keep_their_images(family):
    folder = vision.tiny(family)
    example = Example.of(folder, tokens(3), picture(0), tokens(4))
    async with pair(folder, **SMALL_STEPS) as (old, new):
        first = example.ask(old, 24)
        await until(lambda: len(first.messages) >= 3)
        old.worker.cache.clear()
        first.request.prefix.enabled = False  # so that all of it is computed again
        old.worker.scheduler.requeue(first.request)
        old.worker.wake()
        example.judge((await first).tokens, first.logprobs)
        assert old.counters.prefill_tokens > len(example.tokens)

        async def resume(salt, **request):
            request |= {"salt": salt, "output_tokens": first.tokens[:10]}
            via = request.pop("via", None)
            rest = await example.ask(new, 24, request=request, via=via)
            example.judge(first.tokens[:10] + rest.tokens, first.logprobs[:10] + rest.logprobs)

        await example.ask(old, 10, request={"salt": "drained"})
        kept = PrefixSource(old.peer, len(example.tokens) + 9)
        await resume("drained", hints=RoutingHints(source=kept))
        assert new.counters.prefix_pulls == 1 and not new.rank.tower.is_loaded
        await old.service.stop()
        await resume("lost", via=old)
        assert new.counters.transfer_failures == 1 and new.rank.tower.is_loaded


@in_loop
async def test_gemmas_images_are_computed_whole_in_a_crowded_cache():
    folder = vision.tiny("gemma3")
    examples = [Example.of(folder, tokens(2 + n), picture(n), tokens(2)) for n in range(5)]
    async with node(folder, cache_size="256KiB", max_model_len=128, **SMALL_STEPS) as worker:
        await asyncio.gather(*(example.check(worker, 70) for example in examples))
        assert worker.counters.preemptions
        await worker.idle()


def copy_with_mtp_head(folder):
    """Copy the tiny Qwen3.5, and make an MTP head of its attention layer."""
    shutil.copytree(vision.tiny("qwen3_5"), folder)
    tensors = load_file(folder / "model.safetensors")
    head = {"mtp.fc.weight": torch.eye(64, 128)}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{name}.weight"] = torch.zeros(64)
    for name, tensor in tensors.items():
        if "layers.1." in name:
            head["mtp.layers.0." + name.split("layers.1.")[1]] = tensor
    copies = {name: tensor.clone() for name, tensor in (tensors | head).items()}
    save_file(copies, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "method"), [("qwen3_5", "ngram"), ("qwen3_5", "mtp"), ("gemma3", "draft_model")]
)
@in_loop
async def test_speculation_is_exact_and_a_sampled_placeholder_is_text(family, method, tmp_path):
    example = two_images(vision.tiny(family))
    folder = copy_with_mtp_head(tmp_path / "model") if method == "mtp" else example.folder
    speculation = {"method": method} | ({"model": str(folder)} if method == "draft_model" else {})
    async with node(folder, speculation=speculation, **SMALL_STEPS) as worker:
        await example.check(worker, 16)
        call = await example.ask(worker, 16, logit_bias=((IMAGE_TOKEN, 100),))
        assert call.tokens == [IMAGE_TOKEN] * 16
        assert (
            worker.counters.accepted_tokens if method == "ngram" else worker.counters.draft_tokens
        )
        expected = example.reference_logprobs(call.tokens[:-1])[-16:, IMAGE_TOKEN]
        assert call.logprobs == pytest.approx(expected.tolist(), abs=2e-3)


@in_loop
async def test_a_sender_refuses_an_image_that_would_fail_its_step():
    folder = vision.tiny("gemma3")
    example = Example.of(folder, tokens(3), picture(0))  # the hand-over would end inside it
    async with pair(folder) as (prefill, decode):
        await example.check(decode, via=prefill)
        assert (decode.counters.transfer_failures, prefill.counters.prefill_tokens) == (1, 0)


def test_an_image_names_every_prefix_that_holds_any_of_it():
    def keys(*images):
        chain = TokenChain("model", Prompt(list(range(60)), "", images))
        return [chain.key(position) for position in range(61)]

    for offset in (0, 15, 16, 21):
        images = [Image.of(offset, 2, 3, b"a"), Image.of(offset, 2, 3, b"b")]
        images.append(Image.of(offset, 3, 2, b"a"))
        for position, found in enumerate(zip(keys(), *map(keys, images), strict=True)):
            assert len(set(found)) == (1 if position <= offset else 4)
        assert keys(images[0]) == keys(images[0].without_pixels())


def copy_with_tower_apart(folder, change=lambda tower: None):
    """Copy the tiny Qwen3.5, with its vision tower in a file of its own."""
    shutil.copytree(vision.tiny("qwen3_5"), folder)
    text = load_file(folder / "model.safetensors")
    tower = {name: text.pop(name).clone() for name in list(text) if "visual" in name}
    change(tower)
    save_file(text, folder / "text.safetensors")
    save_file(tower, folder / "tower.safetensors")
    (folder / "model.safetensors").unlink()
    files = dict.fromkeys(text, "text.safetensors") | dict.fromkeys(tower, "tower.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def test_the_identity_covers_the_tower_and_the_processor_but_text_keys_do_not(tmp_path):
    original = copy_with_tower_apart(tmp_path / "original")
    retrained = copy_with_tower_apart(tmp_path / "retrained", lambda t: t[min(t)].add_(1))
    resized = copy_with_tower_apart(tmp_path / "resized")
    file = resized / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0, 0, 0]}))
    blind = copy_with_tower_apart(tmp_path / "blind")
    (blind / "preprocessor_config.json").unlink()
    identities = [make_config(folder).identity for folder in (original, retrained, resized, blind)]
    assert len(set(identities)) == 4
    assert len(set(map(sampled_identity, identities))) == 1
    assert "preprocessor_config.json" in open_model(str(blind)).vision.reason

    source = open_model(str(original))
    shutil.copy(retrained / "tower.safetensors", original)
    with pytest.raises(ConfigError, match="another vision tower"):
        find_local_copy(source)


@in_loop
async def test_a_broken_tower_fails_only_the_requests_that_need_it(tmp_path):
    folder = copy_with_tower_apart(tmp_path / "model", lambda tower: tower.pop(min(tower)))
    async with node(folder) as worker:
        (failure,) = (await two_images(folder).ask(worker)).messages
        assert isinstance(failure, Failure) and "does not fit its config" in failure.message
        call = await worker.ask(tokens(9))
        zoo.judge(vision.tiny("qwen3_5"), call.prompt, call.tokens, call.logprobs)


@in_loop
async def test_weight_shards_carry_the_tower(tmp_path):
    folder = vision.tiny("gemma3")
    write_shards(open_model(str(folder)), [ParallelConfig(3, tp=2)], tmp_path)
    async with node(tmp_path, tp=2) as worker:
        await two_images(folder).check(worker)
        assert worker.worker.config.identity == make_config(folder).identity
