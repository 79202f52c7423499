"""A backend with an authority of its own, called by its name or as a replica by its address."""

import json
import ssl
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from app.backends.models import Backend
from app.backends.repository import list_backends
from app.backends.tls import tls_context
from tests.support.tls import certificate
from workers.cli.backends import backends
from workers.engines.vllm.client import Client
from workers.engines.vllm.failures import Failure


class Models(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "secure"}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return certificate(tmp_path_factory.mktemp("tls") / "ca.pem")


@pytest.fixture(scope="module")
def port(pem):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with ThreadingHTTPServer(("127.0.0.1", 0), Models) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port
        server.shutdown()


def add(services, *words):
    words = ["add", *words, "--data-dir", services.settings.data_dir]
    return CliRunner().invoke(backends, [str(word) for word in words])


async def models_of(backend):
    async with Client(backend.url, None, tls_context(backend)) as client:
        return list(await client.models())


@pytest.mark.parametrize("scheme", ["https", "dns+https"])
async def test_its_own_authority_is_trusted_and_its_private_key_not_kept(
    services, pem, port, scheme
):
    assert add(services, f"{scheme}://localhost:{port}", "--ca", pem).exit_code == 0
    with services.db.read() as session:
        [backend] = list_backends(session)
    assert ("PRIVATE" in pem.read_text(), "PRIVATE" in backend.ca) == (True, False)
    assert await models_of(backend) == ["secure"]
    https = urllib.request.HTTPSHandler(context=tls_context(backend))
    with urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open(backend.url) as r:
        assert r.status == 200


async def test_another_authority_or_name_is_refused(pem, port, tmp_path):
    url, other = f"https://127.0.0.1:{port}", certificate(tmp_path / "other.pem")
    for ca, name in [(None, "localhost"), (other, "localhost"), (pem, "wrong"), (pem, None)]:
        with pytest.raises(Failure, match="CERTIFICATE_VERIFY_FAILED"):
            await models_of(Backend(url=url, ca=ca and ca.read_text(), server_name=name))


def test_a_ca_that_cannot_be_used_is_explained(services, pem, tmp_path):
    (tmp_path / "junk").write_bytes(b"\xff nothing")
    assert "no certificate" in add(services, "https://a.invalid", "--ca", tmp_path / "junk").output
    assert "https://" in add(services, "http://a.invalid", "--ca", pem).output
