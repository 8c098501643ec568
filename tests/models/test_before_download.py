"""A model that cannot be served is refused before its weights are downloaded."""

import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from tokenizers import Tokenizer, models

from kvspan.cluster.configs import open_served_model
from kvspan.core.errors import ConfigError
from kvspan.core.settings import parse_settings
from kvspan.models.families import ALIASES, READERS, WRAPPERS
from kvspan.models.loading.survey import survey_model
from support import dflash, zoo
from support.model_cases import SINGLE, edit_config, edit_tensors


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of the repository owner/tiny, and that of its downloaded files.

    Whole files are copied. Headers come from a local server, through the hub's real client.
    """
    remote = shutil.copytree(zoo.tiny("llama"), tmp_path / "remote")
    Tokenizer(models.BPE({"a": 0}, [])).save(str(remote / "tokenizer.json"))
    cache = tmp_path / "snapshots" / ("a" * 40)
    cache.mkdir(parents=True)

    def download(name, revision, tqdm_class, **patterns):
        files = [file.name for file in remote.iterdir()]
        for file in huggingface_hub.utils.filter_repo_objects(files, **patterns):
            shutil.copy(remote / file, cache)
        return str(cache)

    class RangeHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            first, last = map(int, re.findall(r"\d+", self.headers["range"]))
            data = (remote / self.path.rsplit("/", 1)[1]).read_bytes()[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), RangeHandler) as server:
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        read_header = api.parse_safetensors_file_metadata
        monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", read_header)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield remote, cache
        server.shutdown()


def open_from_hub(**options):
    return open_served_model(parse_settings({"model": "owner/tiny"} | options), may_use_gpus=False)


def add_tensor(name, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors | {name: tensor})


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda folder: edit_config(folder, model_type="gemma4"), {}, "model_type 'gemma4'"),
        (lambda folder: edit_config(folder, num_hidden_layers=4), {}, r"layers\.3\..* is missing"),
        (add_tensor("model.norm.weight", torch.ones(64).char()), {}, "has dtype I8"),
        (add_tensor("model.layers.0.mlp.up_proj.SCB", torch.ones(96)), {}, "no use for .*SCB"),
        (lambda folder: (folder / "tokenizer.json").unlink(), {}, "has no tokenizer"),
        (None, {"decode": {"tp": 3}}, "3 ranks cannot share"),
        (None, {"max_model_len": 5000}, "max_model_len: 5000 is above"),
        (None, {"speculation": {"method": "mtp"}}, "speculation"),
    ],
)
def test_no_weights_are_downloaded_for_a_refusal(hub, change, options, cause):
    remote, cache = hub
    if change:
        change(remote)
    with pytest.raises(ConfigError, match=cause):
        open_from_hub(**options)
    assert not (cache / SINGLE).exists()


def test_no_weights_are_downloaded_for_a_drafter_that_lacks_tensors(hub, tmp_path):
    remote, cache = hub
    draft = dflash.write("plain", tmp_path / "draft", architectures=["DFlash2DraftModel"])
    with pytest.raises(ConfigError, match=r"attention_conv\.base_kernel is missing"):
        open_from_hub(speculation={"method": "dflash", "model": str(draft)})

    shutil.copytree(zoo.tiny("qwen3_5_text"), remote, dirs_exist_ok=True)
    with pytest.raises(ConfigError, match=r"has no mtp\.\* tensors"):
        open_from_hub(speculation={"method": "mtp"})
    add_tensor("mtp.norm.weight", torch.ones(64))(remote)
    with pytest.raises(ConfigError, match=r"mtp\.layers\.0\..* is missing"):
        open_from_hub(speculation={"method": "mtp"})
    assert not (cache / SINGLE).exists()


def test_a_model_that_can_be_served_is_downloaded(hub):
    speculation = {"method": "dflash", "model": str(dflash.tiny("plain"))}
    source = open_from_hub(decode={"tp": 2}, speculation=speculation)
    assert not source.awaits_download
    assert source.weights == "checkpoint" and (source.folder / SINGLE).exists()


def test_a_refusal_lists_only_what_can_be_served(hub):
    remote, _ = hub
    edit_config(remote, model_type="gpt2")
    for refuse in (open_from_hub, lambda: survey_model("owner/tiny")):
        with pytest.raises(ConfigError) as refusal:
            refuse()
        listed = str(refusal.value).partition("these are: ")[2].split(", ")
        assert set(listed) == {*READERS, *WRAPPERS, *ALIASES}
