"""How `kvspan serve` reads its command line, and the model that its settings name."""

import re
import shutil

import huggingface_hub
import pytest
from typer.testing import CliRunner

from kvspan.cli.main import app
from kvspan.cluster import deployment
from kvspan.core.errors import ConfigError
from support import zoo


class WouldStart(Exception):
    """Raised, with the settings and the configs, where Ray would be started."""


@pytest.fixture
def serve(monkeypatch):
    def check_configs(settings, *arguments, check=deployment.check_configs):
        raise WouldStart(settings, check(settings, *arguments))

    monkeypatch.setattr("kvspan.cli.serve.block_torch_import", lambda: None)
    monkeypatch.setattr(deployment, "check_configs", check_configs)

    def serve(*arguments):
        with pytest.raises(WouldStart) as caught:
            CliRunner().invoke(app, ["serve", *map(str, arguments)], catch_exceptions=False)
        return caught.value.args

    return serve


def test_the_version():
    assert re.fullmatch(r"kvspan \d+\.\d+\S*\n", CliRunner().invoke(app, ["--version"]).stdout)


def test_the_argument_is_a_model_or_a_file(serve, tmp_path):
    model = zoo.tiny("llama")
    settings, _ = serve(model, "--port=0", "--host=localhost")
    router = settings.router
    assert (settings.model, router.http_port, router.host) == (str(model), 0, "localhost")

    file = tmp_path / "settings"
    file.write_text(f"model: {model}\nserved_model_name: [a, b, a]\nrouter.http_port: 1")
    settings, configs = serve(file, "--port=2", "--set=router.grpc_port=3")
    assert (settings.router.http_port, settings.router.grpc_port) == (2, 3)
    served = configs.served_model()
    assert (served.names, served.path, served.chat_template) == (("a", "b"), str(model), None)

    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages }}")
    _, configs = serve(model, f"--set=chat_template={template}")
    assert configs.served_model().chat_template == "{{ messages }}"

    for arguments, cause in (
        (["missing.yaml"], "missing.yaml: No such file"),
        (["owner/name", "--model", model], "--model names the model"),
        ([model, "--host=0.0.0.0"], "api_key"),
        ([model, "--set=revision=v2"], "revision: is for a model on the hub"),
        ([model, "--set=router.cache_events_pod=a"], "needs router.cache_events"),
    ):
        with pytest.raises(ConfigError, match=cause):
            serve(*arguments)


def test_a_revision_chooses_among_a_repositorys_commits(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("1.10", "b" * 40)):
        (repository / "refs" / branch).write_text(commit)
        shutil.copytree(zoo.tiny("llama"), repository / "snapshots" / commit)
    assert serve("owner/tiny")[1].source.revision == "a" * 40
    assert serve("owner/tiny", "--set=revision=1.10")[1].source.revision == "b" * 40
    with pytest.raises(ConfigError, match="not available from the hub"):
        serve("owner/tiny", "--set=revision=v3")
