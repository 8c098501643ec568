"""The launchers' dry runs and refusals, and the example files. test_two_nodes.py runs them."""

import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import huggingface_hub.constants
import pytest
import yaml
from typer.testing import CliRunner

from kvspan.cli.main import app
from kvspan.cluster.doctor.doctor import _worker_nodes
from kvspan.cluster.launch.host import resolve_host_address
from kvspan.cluster.runtime.connection import _wait_for_head, ray_address, stop_grace_seconds
from kvspan.cluster.runtime.placement import ClusterNode
from kvspan.core.errors import ConfigError, DeploymentError
from kvspan.core.settings import ClusterSettings, load_settings, parse_settings
from kvspan.router.auth import check_security_settings
from support import zoo

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO_DGX = str(EXAMPLES / "two-dgx.yaml")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """The examples' key is set, and the hub is out of reach."""
    monkeypatch.setenv("KVSPAN_API_KEY", "the-examples-key")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("kvspan.cli.launch.block_torch_import", lambda: None)


def launch(*arguments):
    return CliRunner().invoke(app, ["launch", *arguments], catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("name", "ranks"), [("cluster", 2), ("dgx", 8), ("two-dgx", 16), ("four-sparks", 8)]
)
def test_an_example_loads_and_fills_its_machines(name, ranks):
    settings = load_settings(EXAMPLES / f"{name}.yaml")
    assert sum(role.replicas * role.tp * role.pp for role in settings.roles.values()) == ranks
    check_security_settings(settings.router)
    assert settings.router.host == ("127.0.0.1" if name == "cluster" else "0.0.0.0")


def test_the_ray_job_asks_for_what_its_settings_need(tmp_path):
    config_map, claim, job, _ = yaml.safe_load_all((EXAMPLES / "rayjob.yaml").read_text())
    (tmp_path / "cluster.yaml").write_text(config_map["data"]["cluster.yaml"])
    settings = load_settings(tmp_path / "cluster.yaml")
    check_security_settings(settings.router)
    cluster = job["spec"]["rayClusterSpec"]
    groups = cluster["workerGroupSpecs"]
    for role, group in zip(settings.roles.values(), groups, strict=True):
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert (role.node_labels, role.tp) == (group["labels"], int(limits["nvidia.com/gpu"]))
        assert settings.transfer.require_rdma and any(key.startswith("rdma/") for key in limits)
    for group in (*groups, cluster["headGroupSpec"]):
        pod = group["template"]["spec"]
        container = pod["containers"][0]
        variables = {variable["name"]: variable.get("value") for variable in container["env"]}
        assert {"name": "models", "mountPath": variables["HF_HOME"]} in container["volumeMounts"]
        assert pod["volumes"][-1]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert "KVSPAN_API_KEY" in variables  # the head's


def plan(*arguments):
    return [line[2:].strip() for line in launch(*arguments, "--dry-run").splitlines()]


def test_a_dry_run_says_where_ranks_and_clients_go():
    shown = plan("hosts", TWO_DGX, "--hosts=me@dgx1,dgx2")
    assert shown[3:8] == [
        "If each node has 8 GPUs, the fewest that fit (see --gpus-per-node):",
        "prefill-0 (tp 4, pp 1, dcp 1): ranks 0-3 on dgx1",
        "prefill-1 (tp 4, pp 1, dcp 1): ranks 0-3 on dgx1",
        "decode-0 (tp 8, pp 1, dcp 4): ranks 0-7 on dgx2",
        "OpenAI API at http://dgx1:8000/v1, gRPC at dgx1:50051.",
    ]
    assert shown[-1].startswith("Not checked: Qwen/") and "the hub is out of reach" in shown[-1]

    sparks = str(EXAMPLES / "four-sparks.yaml")
    label = "--set=decode.node_labels={ray.io/accelerator-type: GB10}"
    shown = plan("slurm", sparks, "--nodes=4", "--gpus-per-node=1", label)
    ranks = ", ".join(f"rank {rank} on NODE{rank}" for rank in range(4))
    assert f"prefill-0 (tp 4, pp 1, dcp 1): {ranks}" in shown
    assert "Not checked: decode's label ray.io/accelerator-type." in shown
    with pytest.raises(ConfigError, match=r"decode-0 needs 4 GPUs .* lacks 4"):
        plan("slurm", sparks, "--nodes=4", "--gpus-per-node=1", "--set=cluster.mps=false")


def test_a_dry_run_refuses_the_models_that_serve_would(tmp_path):
    model = shutil.copytree(zoo.tiny("llama", tokenizer=True), tmp_path / "model")
    (tmp_path / "cluster.yaml").write_text(f"model: {model}")
    arguments = ["hosts", str(tmp_path / "cluster.yaml"), "--hosts=a,b", "--gpus-per-node=0"]
    assert plan(*arguments)[4:] == [
        "prefill-0 (tp 1, pp 1, dcp 1): rank 0 on a",
        "decode-0 (tp 1, pp 1, dcp 1): rank 0 on b",
        "OpenAI API at http://127.0.0.1:8000/v1, gRPC at 127.0.0.1:50051, for clients on a only. "
        "For others, set router.host.",
        "Not checked: the nodes' memory, ports, NICs and TLS files.",
    ]
    for assignment, cause in (
        ("decode.tp=7", "decode: .*7"),
        ("max_model_len=99999999", "max_model_len"),
        ("prefill.cache_size=1", "prefill.cache_size"),
        ("model=/no/such", "no such folder"),
    ):
        with pytest.raises(ConfigError, match=cause):
            plan(*arguments, f"--set={assignment}")
    (model / "generation_config.json").write_text("{")
    with pytest.raises(ConfigError, match="generation_config"):
        plan(*arguments)


def test_the_head_gets_the_launchers_variables_on_its_input_only(monkeypatch):
    launches = []
    monkeypatch.setattr("kvspan.cluster.launch.launcher.run_launch", launches.append)
    monkeypatch.setattr("kvspan.core.process.run_until_signalled", lambda _: None)
    monkeypatch.setenv("CHAT_KEY", "a-secret")
    monkeypatch.setenv("HOME", "/launcher")
    assignments = ["router.api_key=${CHAT_KEY}", "checkpoint_dir=${HOME}/cache"]
    launch("hosts", TWO_DGX, "--hosts=a,b", *(f"--set={text}" for text in assignments))
    (config,) = launches
    request = config.serve_request
    assert "a-secret" not in f"{config.describe()} {request.settings} {request.assignments}"

    monkeypatch.setattr("os.environ", {"HOME": "/head"} | request.environment)
    settings = load_settings(Path(TWO_DGX), None, request.assignments)
    assert settings.router.api_key.get_secret_value() == "a-secret"
    assert settings.checkpoint_dir == Path("/launcher/cache") and "HOME" not in request.environment


def test_a_dry_run_shows_each_hosts_command_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-secret")
    (tmp_path / "hosts").write_text("me@one  # the head\r\n\r\ntwo\r\n")
    options = ["--interface=ib0", "--python=/my env/python", "--set=router.api_key=a-secret"]
    shown = launch("hosts", TWO_DGX, f"--hosts=@{tmp_path / 'hosts'}", *options, "--dry-run")
    head, other = (shlex.split(line) for line in shown.splitlines()[:2])
    assert (head[0], head[-2], other[-2]) == ("ssh", "me@one", "two")
    python, *arguments = shlex.split(head[-1].partition("; exec ")[2])
    assert python == "/my env/python"
    assert arguments[:5] == ["-m", "kvspan", "launch", "host", "one"]
    assert arguments[5:] == ["--number=0", "--head=6379", "--interface=ib0"]
    assert "--number=1 --head=HEAD_ADDRESS:6379" in other[-1] and "a-secret" not in shown


def test_a_quoted_home_folder_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", str(EXAMPLES))
    assert "ssh" in launch("hosts", "~/two-dgx.yaml", "--hosts=a,b", "--dry-run")
    assert shlex.quote(TWO_DGX) in launch("slurm", "~/two-dgx.yaml", "--nodes=2", "--dry-run")


def test_the_doctor_examines_the_nodes_that_a_selector_names():
    nodes = [ClusterNode(name, name, name, {"rack": name}) for name in "abcd"]
    selectors = {"prefill": "in(a,b)", "decode": "!in(a,b,c)"}
    roles = {role: {"node_labels": {"rack": selector}} for role, selector in selectors.items()}
    examined = _worker_nodes(nodes, parse_settings({"model": "m"} | roles))
    assert [node.name for node in examined] == ["a", "b", "d"]


def test_a_slurm_dry_run_is_a_batch_script():
    options = ["--nodes=2", "--gpus-per-node=8", "--set=cluster.stop_seconds=80", "--dry-run"]
    script = launch("slurm", TWO_DGX, *options, "--", "--time=60")
    for directive in ("--nodes=2", "--gpus-per-node=8", "--signal=B:TERM@120"):
        assert f"\n#SBATCH {directive}\n" in script
    assert script.endswith("sbatch --time=60\n") and "the-examples-key" not in script
    subprocess.run(["sh", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([TWO_DGX, "--hosts=,"], "names no host"),
        ([TWO_DGX, "--hosts=a,b,a"], "a is given twice"),
        ([TWO_DGX, "--hosts=-oOption"], "expected .USER@.NAME"),
        ([TWO_DGX, "--hosts=@/no/such/file"], "No such file"),
        ([TWO_DGX, "--hosts=a", "--shell=ssh"], "has no {host}"),
        ([TWO_DGX, "--hosts=a", "--set=decode.pt=2"], "unknown key"),
        ([TWO_DGX, "--hosts=a", "--set=router.api_key=${NOT_SET}"], "NOT_SET is not set"),
        ([str(EXAMPLES / "cluster.yaml"), "--hosts=a", "--set=router.host=0.0.0.0"], "api_key"),
        ([TWO_DGX, "--hosts=a"], "decode-0 needs a node labelled kvspan/node=1"),
        ([TWO_DGX, "--hosts=a,b", "--gpus-per-node=4"], "decode-0 needs 8 GPUs .* lacks 4"),
        ([TWO_DGX, "--hosts=a,b", "--set=router.cache_events=5557"], "cache_events"),
        ([TWO_DGX, "--hosts=a", "--set=cluster.address=auto"], "its own cluster"),
        (["--hosts=a", "--set=decode.tp=2"], "needs a YAML file"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(arguments, problem):
    with pytest.raises(ConfigError, match=problem):
        launch("hosts", *arguments, "--dry-run")


def test_a_host_that_cannot_be_started_is_named():
    with pytest.raises(DeploymentError, match=r"(one) did not start \(status 1\)"):
        launch("hosts", TWO_DGX, "--hosts=one,two", "--shell=false {host}")


def test_a_host_checks_its_own_address():
    assert resolve_host_address("localhost", None) == "127.0.0.1"
    assert resolve_host_address("any", "lo") == "127.0.0.1"
    with pytest.raises(ConfigError, match=r"has no none0 with an address: .*lo \(127.0.0.1\)"):
        resolve_host_address("any", "none0")
    with pytest.raises(ConfigError, match="not an address of that host"):
        resolve_host_address("127.0.0.9", None)


def test_only_a_job_takes_its_cluster_from_the_environment(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    assert ray_address(ClusterSettings()) is None
    assert stop_grace_seconds() is None
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert (ray_address(ClusterSettings()), stop_grace_seconds()) == ("127.0.0.1:1", 3)


def test_a_cluster_that_is_not_there_is_an_error_and_not_a_hang():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(DeploymentError, match=r"no Ray head answers at 127.0.0.1"):
            _wait_for_head(f"127.0.0.1:{closed.getsockname()[1]}", 0.01)
    for address in ("localhost", "http://localhost:8265", "localhost:port"):
        with pytest.raises(ConfigError, match="HOST:PORT"):
            _wait_for_head(address, 0.01)
