"""Record an outside reference's logprobs for the tiny Kimi-K3 of support/kimi_k3.py.

The reference is NVIDIA's nemo-automodel 0.7.0, which needs too much to be a test dependency:

    pip install --no-deps --target /tmp/nemo nemo-automodel==0.7.0
    PYTHONPATH=/tmp/nemo python tests/record_kimi_k3.py

Its own adapter reads the checkpoint, and its own model runs in float32. It takes three operators
from flash-linear-attention's GPU kernels. Here they are transformers' torch code for Kimi-Linear.
"""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.kimi_k3 import model as reference
from nemo_automodel.components.models.kimi_k3.config import KimiK3TextConfig
from safetensors.torch import load_file, save_file
from transformers.models.kimi_linear import modeling_kimi_linear as kimi_linear

from support import kimi_k3
from support.driver import scheduled_texts, token_ids


class ShortConvolution(torch.nn.Conv1d):
    def __init__(self, hidden_size, kernel_size, activation, dtype):
        assert activation == "silu"
        super().__init__(hidden_size, hidden_size, kernel_size, groups=hidden_size, bias=False)

    def forward(self, x, **_):
        padded = F.pad(x.transpose(1, 2), (self.kernel_size[0] - 1, 0))
        return F.silu(super().forward(padded)).transpose(1, 2), None


def gated_norm(size, eps, activation, dtype):
    assert activation == "sigmoid"
    return kimi_linear.KimiLinearRMSNormGated(size, eps)


def delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel, **_):
    return kimi_linear.recurrent_kimi_delta_attention(
        q,
        k,
        v,
        g=g,
        beta=beta,
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )


def load_reference(folder):
    reference.ShortConvolution = ShortConvolution
    reference.FusedRMSNormGated = gated_norm
    reference.chunk_kda = delta_rule
    config = KimiK3TextConfig(**kimi_k3.TINY, kda_use_fused_gate=False)
    backend = BackendConfig(attn="eager", linear="torch", experts="torch", dispatcher="torch")
    model = reference.KimiK3ForCausalLM(config, backend=backend)
    stored = load_file(folder / "model.safetensors")
    text = {name: tensor for name, tensor in stored.items() if name.startswith("language_model.")}
    model.load_state_dict(model.state_dict_adapter.from_hf(text), strict=True)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    return model.eval()


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as folder:
        model = load_reference(kimi_k3.write(Path(folder)))

    def logprobs(ids):
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)

    scheduled = torch.cat([logprobs(text) for text in scheduled_texts()])
    prompt = token_ids(150, seed=7)
    answer = []
    answer_logprobs = []
    for _ in range(12):
        logprob, token = logprobs(prompt + answer)[-1].max(0)
        answer.append(int(token))
        answer_logprobs.append(float(logprob))
    recording = {
        "scheduled": scheduled[:, :: kimi_k3.TOKEN_STRIDE].contiguous(),
        "prompt": torch.tensor(prompt),
        "answer": torch.tensor(answer),
        "answer_logprobs": torch.tensor(answer_logprobs),
    }
    save_file(recording, kimi_k3.RECORDING, metadata={"reference": "nemo-automodel 0.7.0"})


if __name__ == "__main__":
    main()
