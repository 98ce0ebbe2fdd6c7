"""HTTPS, with certificates from the `openssl` command and Python's client."""

import contextlib
import http.client
import json
import ssl
import subprocess

import pytest

from harness import ENDLESS, MODEL, PATIENCE, events, wait_until, winnow


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """NAME.crt and NAME.key for each of three parties, signed by itself."""
    folder = tmp_path_factory.mktemp("tls")
    for name in ("server", "client", "stranger"):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
            f" -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def start(serve, keys, *flags):
    return serve(MODEL, "--ssl-certfile", keys / "server.crt", "--ssl-keyfile", keys / "server.key", *flags)


@contextlib.contextmanager
def connect(server, keys, name=None):
    context = ssl.create_default_context(cafile=keys / "server.crt")
    if name:
        context.load_cert_chain(keys / f"{name}.crt", keys / f"{name}.key")
    connection = http.client.HTTPSConnection(server.host, server.port, timeout=PATIENCE, context=context)
    with contextlib.closing(connection):
        yield connection


def get(connection, path):
    connection.request("GET", path)
    return json.load(connection.getresponse())


def test_replies_and_streams_share_a_connection(serve, keys, plain_server):
    server = start(serve, keys)
    with pytest.raises(ConnectionError):
        server.fetch("/health")
    body = {"prompt": "Hello", "temperature": 0, "max_tokens": 8, "padding": "x" * 300_000}
    expected = plain_server.json("/v1/completions", body)["choices"][0]["text"]
    with connect(server, keys) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
        assert "".join(chunk["choices"][0]["text"] for chunk in events(connection.getresponse())) == expected
        connection.request("POST", "/v1/completions", json.dumps(body))
        assert json.load(connection.getresponse())["choices"][0]["text"] == expected


def test_a_client_that_leaves_cancels_its_request(serve, keys):
    server = start(serve, keys)
    with connect(server, keys) as watcher:
        with connect(server, keys) as connection:
            connection.request("POST", "/v1/completions", json.dumps(ENDLESS))
            wait_until(lambda: get(watcher, "/load")["server_load"] == 1)
        wait_until(lambda: "POST /v1/completions" in server.log())
    assert " 499 " in server.log()
    assert "finish=abort" in server.log()


@pytest.mark.parametrize(("level", "admitted"), [("1", {"client", None}), ("2", {"client"})])
def test_clients_certificates(serve, keys, level, admitted):
    server = start(serve, keys, "--ssl-ca-certs", keys / "client.crt", "--ssl-cert-reqs", level)
    answered = set()
    for name in ("stranger", None, "client"):
        with contextlib.suppress(ssl.SSLError, ConnectionError), connect(server, keys, name) as connection:
            get(connection, "/version")
            answered.add(name)
    assert answered == admitted


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ssl-keyfile {0}/server.key", "need --ssl-certfile"),
        ("--ssl-certfile {0}/none.crt", "none.crt: No such file"),
        ("--ssl-certfile {0}/server.key", "must be a certificate in PEM"),
        ("--ssl-certfile {0}/server.crt", "Without --ssl-keyfile"),
        ("--ssl-certfile {0}/server.crt --ssl-keyfile {0}/client.key", "must be the certificate's key"),
        ("--ssl-certfile {0}/server.crt --ssl-keyfile {0}/server.key --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-certfile {0}/server.crt --ssl-keyfile {0}/server.key --ssl-ciphers none", "--ssl-ciphers none"),
    ],
)
def test_a_bad_set_up_names_its_cause(keys, flags, cause):
    result = winnow("serve", MODEL, "--port", "0", *(word.format(keys) for word in flags.split()))
    assert result.returncode == 1
    assert cause in result.stderr
