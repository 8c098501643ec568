import pytest

from kvspan.cluster.deployment import gpu_share
from kvspan.core.errors import ConfigError
from kvspan.core.settings import load_settings


def load(tmp_path, text, **overrides):
    file = tmp_path / "cluster.yaml"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(file, overrides)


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
        ("- model", "expected keys and values"),
        ("model: [", "line 1"),
    ],
)  # fmt: skip
def test_mistakes_name_the_file_the_key_and_the_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"(?s)cluster.yaml: .*{message}"):
        load(tmp_path, text)


def test_gpus_are_shared_only_by_workers_of_one_rank():
    assert gpu_share(0, [4, 4]) == 0
    assert gpu_share(8, [4, 4]) == 1
    assert gpu_share(1, [1, 1, 1]) == 0.3333
    assert gpu_share(2, [1, 1, 1]) == 0.5
    with pytest.raises(ConfigError, match=r"6 ranks .* there are 4"):
        gpu_share(4, [4, 2])
