"""Keys, tokens and TLS, on every route and method that the router has."""

import datetime
import http.client
import ipaddress
import json
import logging
import ssl

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kvspan.core.channels import bearer_metadata, open_channel
from kvspan.core.errors import ConfigError
from kvspan.core.settings import RouterSettings
from kvspan.router.auth import check_security_settings, load_tls_credentials
from kvspan.router.client import Client
from support.scripted import EOS, WAIT, deploy, ids, wait_until

KEY = "client-key"
TOKEN = "admin-token"


def write_self_signed(folder, name, password=None):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(
        issuer_name=subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=now - day,
        not_valid_after=now + day,
    )
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    key_format = serialization.PrivateFormat.PKCS8
    encryption = serialization.NoEncryption()
    if password:
        encryption = serialization.BestAvailableEncryption(password)
    files = {"tls_certificate": folder / f"{name}.crt", "tls_key": folder / f"{name}.key"}
    files["tls_certificate"].write_bytes(certificate.public_bytes(pem))
    files["tls_key"].write_bytes(key.private_bytes(pem, key_format, encryption))
    return files


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    files = write_self_signed(tmp_path_factory.mktemp("tls"), "router")
    with deploy(api_key=KEY, admin_token=TOKEN, **files) as served:
        served.ca = files["tls_certificate"]
        served.decode.script = [*ids("one"), EOS]
        yield served


def https(served, path, body=None, authorization=None):
    context = ssl.create_default_context(cafile=served.ca)
    connection = http.client.HTTPSConnection(
        "127.0.0.1", served.http_port, timeout=WAIT, context=context
    )
    headers = {"Authorization": authorization} if authorization else {}
    if body:
        connection.request("POST", path, json.dumps(body), headers)
    else:
        connection.request("GET", path, headers=headers)
    reply = connection.getresponse()
    result = reply.status, reply.read()
    connection.close()
    return result


def test_http_needs_the_key_everywhere_except_health_and_the_static_page(served):
    calls = [("/v1/completions", {"prompt": "Hi"}), ("/v1/models", None), ("/status", None)]
    for path, body in [*calls, ("/metrics", None)]:
        for wrong in (None, KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {TOKEN}", "Bearer é"):
            status, reply = https(served, path, body, wrong)
            assert status == 401 and "API key" in json.loads(reply)["error"]["message"]
        assert https(served, path, body, f"bearer {KEY}")[0] == 200
    assert https(served, "/health")[0] == 200
    assert https(served, "/health/../status")[0] == https(served, "/unknown")[0] == 401


def test_every_grpc_method_needs_its_own_secret(served):
    with open_channel(served.address, served.ca) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        listing = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        response = next(reflect(listing, metadata=bearer_metadata(KEY)))
        names = {service.name for service in response.list_services_response.service}
        assert names >= {"kvspan.v1.Router", "kvspan.v1.Admin"}

        def status_code(path, secret):
            call = channel.stream_stream(path)(
                iter([b""]), metadata=bearer_metadata(secret), timeout=0.5
            )
            try:
                next(call, None)
            except grpc.RpcError as error:
                return error.code()
            call.cancel()

        for name in names - {"grpc.health.v1.Health"}:
            right, wrong = (TOKEN, KEY) if name == "kvspan.v1.Admin" else (KEY, TOKEN)
            for method in descriptor_pool.Default().FindServiceByName(name).methods:
                path = f"/{name}/{method.name}"
                assert status_code(path, None) == grpc.StatusCode.UNAUTHENTICATED
                assert status_code(path, wrong) == grpc.StatusCode.UNAUTHENTICATED
                assert status_code(path, right) != grpc.StatusCode.UNAUTHENTICATED
    with Client(served.address, api_key=KEY, tls=served.ca) as client:
        assert "".join(reply.text for reply in client.generate("Hi")) == "one"


def test_with_tls_nothing_is_served_in_the_clear(served):
    with pytest.raises(ConnectionError):
        served.call("/health")
    with Client(served.address, api_key=KEY) as client, pytest.raises(grpc.RpcError) as caught:
        client.status(timeout=WAIT)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_only_loopback_is_served_without_a_key():
    for host in ("127.0.0.1", "127.1.2.3", "::1", "localhost"):
        check_security_settings(RouterSettings(host=host))
    for host in ("0.0.0.0", "::", "", "0", "192.0.2.1", "head.example"):
        with pytest.raises(ConfigError, match=r"router\.allow_no_key"):
            check_security_settings(RouterSettings(host=host, admin_token=TOKEN))
        check_security_settings(RouterSettings(host=host, api_key=KEY))
        check_security_settings(RouterSettings(host=host, allow_no_key=True))


def test_unusable_secrets_and_certificates_are_named(tmp_path):
    good = write_self_signed(tmp_path, "good")
    other = write_self_signed(tmp_path, "other")
    for cause, values in [
        ("api_key: must be printable", {"api_key": "clé"}),
        ("admin_token: must be printable", {"admin_token": "two words"}),
        ("must differ", {"api_key": KEY, "admin_token": KEY}),
        ("both or neither", {"tls_key": good["tls_key"]}),
        ("No such file", good | {"tls_key": tmp_path / "missing"}),
        ("not a PEM certificate and its key", good | {"tls_key": other["tls_key"]}),
        ("is encrypted", write_self_signed(tmp_path, "locked", b"password")),
    ]:
        with pytest.raises(ConfigError, match=cause):
            check_security_settings(RouterSettings(**values))
            load_tls_credentials(RouterSettings(**values))


def test_prompts_and_answers_stay_out_of_the_logs(caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "kvspan")
    with deploy(prefill=0, failover_seconds=0) as served:
        served.decode.script = ids("marmalade")
        served.call("/v1/completions", {"prompt": "porcupine", "top_p": 7})
        connection = served.send("/v1/completions", {"prompt": "porcupine"})
        served.decode.submitted()
        wait_until(lambda: not served.dispatcher.num_queued)
        served.kill(served.decode)
        assert connection.getresponse().status == 503
        connection.close()
    assert "lost worker decode-0" in caplog.text
    for word in ("porcupine", "marmalade"):
        assert word not in caplog.text and str(ids(word))[1:-1] not in caplog.text
