"""Settings from a YAML file, from `--set` and from flags."""

import pytest

from kvspan.core.errors import ConfigError
from kvspan.core.settings import load_settings


def load(tmp_path, text, *assignments, **overrides):
    file = tmp_path / "cluster.yaml"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(file, overrides, assignments)


@pytest.mark.parametrize(
    ("text", "size"),
    [("2MiB", 2 << 20), ("8 GiB", 8 << 30), ("8GB", 8 * 10**9), ("8g", 8 << 30), ("'4096'", 4096),
     ("1.5GiB", 3 << 29), ("4096", 4096)],
)  # fmt: skip
def test_sizes(tmp_path, text, size):
    assert load(tmp_path, f"model: m\ndecode: {{cache_size: {text}}}").decode.cache_size == size


def test_only_the_model_is_needed(tmp_path):
    settings = load(tmp_path, b"\xef\xbb\xbfmodel: m\r\nprefill:\r\n")
    assert list(settings.roles) == ["prefill", "decode"]
    assert load(tmp_path, "", model="given").model == "given"


CLEAN = "model: m\ndtype: bfloat16\ndecode:\n  tp: 10\n  pp: 2\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("bfloat16", "BF16"),
        CLEAN.replace("bfloat16", "torch.bfloat16"),
        CLEAN.replace("10", '"10"'),
        CLEAN.replace("10", "010"),
        "model: m\ndtype: bf16\ndecode.tp: 10\ndecode: {pp: 2}",
        "model: m\ndtype: bf16\ndecode: {<<: {tp: 10, pp: 1}, pp: 2}",
    ],
)
def test_other_spellings_mean_the_same(tmp_path, text):
    assert load(tmp_path, text) == load(tmp_path, CLEAN)


def test_text_stays_as_it_was_typed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = "model: 1.10\ncheckpoint_dir: ~/缓存 é\nrouter: {api_key: 0123, allow_no_key: yes}\n"
    settings = load(tmp_path, text + "decode: {node_labels: {region: no}}")
    assert (settings.model, settings.checkpoint_dir) == ("1.10", tmp_path / "缓存 é")
    assert settings.router.api_key.get_secret_value() == "0123"
    assert settings.router.allow_no_key is True
    assert settings.decode.node_labels == {"region": "no"}


def test_assignments_change_only_their_own_key(tmp_path):
    text = "model: m\nmax_model_len: 9\nprefill: &both {tp: 4, pp: 2}\ndecode: *both"
    assignments = "decode.tp=2", "max_model_len=null", "router.host=::1", "model=set"
    more = "transfer={backend: ucx}", "decode.node_labels.ray.io/zone=a=b#c"
    settings = load(tmp_path, text, *assignments, *more, model="flag")
    assert (settings.prefill.tp, settings.decode.tp, settings.decode.pp) == (4, 2, 2)
    assert (settings.model, settings.max_model_len, settings.router.host) == ("flag", None, "::1")
    assert settings.transfer.backend == "ucx"
    assert settings.decode.node_labels == {"ray.io/zone": "a=b#c"}
    assert load_settings(None, assignments=["model=m"]).model == "m"


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["decode.tp"], "expected key=value"),
        (["decode.tpp=2"], "decode.tpp: unknown key; the nearest is decode.tp"),
        (["decode.tp=0"], "decode.tp: .*greater than"),
        (["decode.tp=2", "decode.tp=4"], "decode.tp is given twice"),
        (["router.api_key="], "router.api_key: .*at least 1"),  # as from an unset variable
        (["router.tls_key="], "router.tls_key: expected a path"),
    ],
)
def test_a_bad_assignment_is_not_blamed_on_the_file(tmp_path, assignments, message):
    with pytest.raises(ConfigError, match=f"^--set: {message}"):
        load(tmp_path, "model: m\ndecode: {tp: 1}", *assignments)


@pytest.mark.parametrize("text", ["{api_key: [s3cret]}", "{apikey: s3cret}", "{api_key: 's3cret}"])
def test_no_error_shows_a_secret(tmp_path, text):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, f"model: m\nrouter: {text}")
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("text", ["prefill: {replicas: 0}", "router: {disaggregate: never}"])
def test_colocated_has_no_prefill_workers(tmp_path, text):
    assert list(load(tmp_path, f"model: m\n{text}").roles) == ["decode"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dtype: auto", "model: required"),
        ("model: m\nmax_model_length: 9", "unknown key; the nearest is max_model_len"),
        ("model: m\ndecode: {blocksize: 16}", "nearest is decode.block_size"),
        ("model: m\nhttp_port: 1", "nearest is router.http_port"),
        ("model: m\ndecode: {block_size: 24}", "decode.block_size: .*multiple of 16"),
        ("model: m\ndecode: {cache_size: lots}", "decode.cache_size: expected a size"),
        ("model: m\ndecode: {replicas: 0}", "decode.replicas: at least one"),
        ("model: m\nprefill: {replicas: no}", "prefill.replicas: expected a number"),
        ("model: m\ndtype: int8", "dtype: .*got 'int8'"),
        ("model: m\nrouter: {disaggregate: sometimes}", "router.disaggregate"),
        ("model: m\nmodel: n", "line 2: model is given twice"),
        ("model: m\ndecode: {tp: 1, tp: 2}", "line 2: tp is given twice"),
        ("model: m\ndecode: {tp: 1}\ndecode.tp: 2", "decode.tp is given twice"),
        ("model: m\ndecode:\n\ttp: 2", "line 3: .*not a tab"),
        (b"\nmodel: caf\xe9", "line 2: not UTF-8"),
        ("model: m\nmax_model_len: 4.000", "max_model_len: expected a number of plain digits"),
        ("model: m\ndecode: {cache_size: 1.5}", "decode.cache_size: expected a size"),
        ("model: m\nrouter: {policy: }", "router.policy: has no value"),
        ("model: m\nrouter:\n  api_key:\n", "router.api_key: has no value"),
        ("model: m\ndecode: 2", "decode: expected a section"),
        ("model: m\ncheckpoint_dir: ''", "checkpoint_dir: expected a path"),
        ("model: m\ncheckpoint_dir: ~no-such-user/x", "checkpoint_dir: .*no such home"),
        ("model: m\nspeculation: {tokens: 2}", "speculation: method is required"),
        ("model: m\nspeculation: {model: d}", "speculation: method is required"),
        ("model: m\nspeculation: {method: draft_model}", "speculation: model is required"),
        ("model: m\nspeculation: {method: mtp, model: d}", "speculation: model is for .* not mtp"),
        ("- model", "expected keys and values"),
        ("model: [", "line 1"),
    ],
)  # fmt: skip
def test_mistakes_name_the_file_the_key_and_the_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"(?s)cluster.yaml: .*{message}"):
        load(tmp_path, text)
