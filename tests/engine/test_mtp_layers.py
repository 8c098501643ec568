"""The MTP heads of DeepSeek-V3 and GLM-5.3-Flash, which are stored as one more layer."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvspan.core.errors import ConfigError
from kvspan.core.parallel import ParallelConfig
from kvspan.engine.scheduler.speculator import Speculator
from kvspan.models.loading.mtp import open_mtp
from kvspan.models.loading.shard_writer import write_shards
from kvspan.models.loading.source import open_model
from support import zoo
from support.drafts import Spy
from support.workers import in_loop, make_config, node, tokens

MTP = {"method": "mtp"}
ONE_LAYER = {
    "deepseek_v3": {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "glm5_next": {"layer_types": [zoo.FULL], "mlp_layer_types": ["sparse"]},
}


class PlainResidual(torch.nn.Module):
    """Takes the place of a hyper-connection, and keeps all streams equal to one plain residual."""

    def forward(self, streams):
        return torch.ones(streams.shape[:3]), torch.eye(streams.shape[2]), streams[:, :, 0]


@functools.cache
def build_checkpoint(family):
    """Return a checkpoint with a head under its published names, and a function for its logits.

    The function runs transformers' `MtpLayer` around a one-layer model, whose final norm is the
    head's.
    """
    from transformers.modeling_layers import MtpLayer

    target = zoo.build(family)
    donor = zoo.build(family, 1, **ONE_LAYER[family]).get_decoder()
    if family == "glm5_next":
        donor.layers[0].attn_hc = donor.layers[0].ffn_hc = PlainResidual()
    reference = MtpLayer(
        donor.config,
        decoder_layer_cls=lambda *_: lambda x, **_: donor(inputs_embeds=x, use_cache=False)[0],
        norm_cls=type(donor.norm),
        layer_idx=0,
        use_post_norm=False,
    )
    generator = torch.Generator().manual_seed(0)
    for tensor in reference.state_dict().values():
        noise = torch.randn(tensor.shape, generator=generator)
        tensor.copy_(noise / 11 if tensor.ndim == 2 else 1 + noise / 5)

    head = dict(reference.state_dict()) | {"shared_head.norm.weight": donor.norm.weight.data}
    head["embed_tokens.weight"] = target.get_input_embeddings().weight.data
    head["shared_head.head.weight"] = target.lm_head.weight.data
    stored = load_file(zoo.tiny(family, seed=1, **ONE_LAYER[family]) / "model.safetensors")
    for name, tensor in stored.items():
        if "layers.0." in name and "hc" not in name:
            prefix, own_name = name.split("layers.0.")
            head[own_name] = tensor
    folder = shutil.copytree(zoo.tiny(family), zoo.make_folder("mtp") / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"{prefix}layers.3.{name}": tensor.clone() for name, tensor in head.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    @torch.no_grad()
    def predict(text, count):
        states = target.get_decoder()(torch.tensor([text[:-1]]), use_cache=False)[0]
        states = torch.cat([torch.zeros(1, 1, 64), states], 1)
        text = list(text)
        logits = []
        for _ in range(count):
            embedded = target.get_input_embeddings()(torch.tensor([text]))
            final = reference(embedded, states, None, None, None, None)[:, -1:]
            states = torch.cat([states, final], 1)
            logits.append(target.lm_head(final[0, 0]))
            text.append(int(logits[-1].argmax()))
        return torch.stack(logits)

    return folder, predict


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("deepseek_v3", {"tp": 2, "dcp": 2}),
        ("glm5_next", {"tp": 2, "pp": 2, "expert_parallel": True}),
    ],
)
@in_loop
async def test_the_head_gives_transformers_logits_from_its_checkpoint_and_from_shards(
    family, parallel, monkeypatch, tmp_path
):
    monkeypatch.setattr(Speculator, "count_useful_drafts", lambda *_: 3)
    folder, predict = build_checkpoint(family)
    source = open_model(str(folder))
    write_shards(source, [ParallelConfig(3, **parallel)], tmp_path, drafter=open_mtp(source))
    async with (
        node(folder, transport=True, speculation=MTP) as prefill,
        node(tmp_path, transport=True, speculation=MTP, **parallel) as decode,
    ):
        decode.folder = zoo.tiny(family)  # by which answers are judged
        (first,) = await decode.check([tokens(48)], 14, via=prefill)
        spy = Spy(decode, [first.prompt + first.tokens])
        (replay,) = await decode.check([tokens(48)], 14, via=prefill)
        assert replay.trace.cached_tokens == 47
        assert decode.counters.accepted_tokens > 3
        assert decode.counters.transfer_failures == 0
    assert len(spy.proposals) >= 3
    for text, logits in spy.proposals:
        torch.testing.assert_close(logits, predict(text, len(logits)), atol=2e-4, rtol=0)


def test_a_checkpoint_without_the_head_is_refused():
    with pytest.raises(ConfigError, match=r"speculation: .* has no layers\.3\.\* tensors"):
        make_config(zoo.tiny("deepseek_v3"), speculation=MTP)
