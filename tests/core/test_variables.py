"""`${NAME}` in settings, and the settings that take one value or a list."""

import pytest

from kvspan.core.errors import ConfigError
from kvspan.core.settings import load_settings

SECRET = "s3cret: #{'$x${OTHER}\\1"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    monkeypatch.setenv("TP", "4")
    monkeypatch.setenv("BLANK", "")
    monkeypatch.delenv("UNSET", raising=False)

    def load(text, *assignments):
        (tmp_path / "cluster.yaml").write_text(f"model: m\n{text}")
        return load_settings(tmp_path / "cluster.yaml", None, assignments)

    return load


@pytest.mark.parametrize(
    "arguments",
    [
        ["router:\n  api_key: ${KEY}"],
        ["router: {api_key: ${KEY}, http_port: 0}"],
        ["router.api_key: '${KEY}'"],
        ["router.api_key: ${UNSET}", "router.api_key=${KEY}"],
        ["", "router={api_key: ${KEY}}"],
    ],
)
def test_a_variable_is_text_and_is_expanded_once(load, arguments):
    settings = load(*arguments)
    assert settings.router.api_key.get_secret_value() == SECRET
    assert "s3cret" not in repr(settings)


def test_any_value_may_have_variables(load):
    settings = load("decode.tp: ${TP}\nserved_model_name: [a${TP}${TP}, b]  # ${UNSET}")
    assert (settings.decode.tp, settings.served_model_name) == (4, ("a44", "b"))


@pytest.mark.parametrize(
    ("text", "value", "warns"),
    [
        ("$${KEY}", "${KEY}", False),
        ("pa$$word$", "pa$$word$", False),
        ("a$KEY", "a$KEY", False),
        ("$KEY", "$KEY", True),
        ("${KEY:-x}", "${KEY:-x}", True),
    ],
)
def test_any_other_dollar_is_literal(load, caplog, text, value, warns):
    assert load(f"router.api_key: {text}").router.api_key.get_secret_value() == value
    assert ("router.api_key is taken literally" in caplog.text) == warns


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("router.api_key: ${UNSET}", "yaml: router.api_key: the environment variable UNSET is not"),
        ("router.api_key: ${BLANK}", "router.api_key: .* at least 1"),
        ("decode.tp: ${KEY}", r"decode.tp: .*, got the value of '\${KEY}'"),
        ("decode.tp: [${KEY}]", "decode.tp: "),
        ("router.allowed_origins: ${KEY}", r"expected \* or an origin"),
        ("router.allowed_origins: https://a.example/chat", "an origin with no path"),
        ("router.traces_endpoint: http://me:s3cret@localhost:4318", "with no password"),
        ("router.traces_endpoint: grpc://localhost:4317", "OTLP/HTTP"),
        ("router.api_kye: ${KEY}", "unknown key"),
        ("router.cache_events_pod: a@b", "cache_events_pod"),
        ("served_model_name: [a, '']", "served_model_name.1"),
    ],
)
def test_an_error_names_the_key_and_shows_no_secret(load, text, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        load(text)
    assert "s3cret" not in str(caught.value)


def test_one_value_or_a_list(load):
    assert load("served_model_name: chat").served_model_name == ("chat",)
    assert load("", "served_model_name=[chat, 7]").served_model_name == ("chat", "7")
    origins = "router.allowed_origins: [HTTPS://Chat.example:443/, 'http://[::1]:3000']"
    assert load(origins).router.allowed_origins == ("https://chat.example", "http://[::1]:3000")
