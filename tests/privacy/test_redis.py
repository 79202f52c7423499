"""Whom the clients of a real Redis trust."""

from contextlib import closing

import pytest
import redis
from kombu.exceptions import OperationalError

from app.infra.broker import SHORT_QUEUE, Broker, Task, create_celery
from app.settings import Settings
from tests.support.servers import Redis
from tests.support.stack import free_port
from tests.support.tls import certificate

PASSWORD, IN_A_URL = "p@ss;/", "p%40ss%3B%2F"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A Redis with a password, on TLS and on a socket too."""
    pem, port = certificate(tmp_path_factory.mktemp("tls") / "ca.pem"), free_port()
    flags = ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem]
    flags += ["--tls-auth-clients", "no", "--requirepass", PASSWORD, "--unixsocket", "r.sock"]
    with Redis(flags=flags) as server:
        yield {"tls": port, "port": server.port, "pem": pem, "folder": server.folder}


@pytest.mark.parametrize(
    "url",
    [
        "rediss://:{password}@localhost:{tls}/2?ssl_ca_certs={pem}",
        "rediss://default:{password}@localhost:{tls}?db=2&ssl_ca_certs={pem}",
        "redis://127.0.0.1:{port}?db=2&password={password}&socket_timeout=3",
        "unix://:{password}@{folder}/r.sock?db=2",
    ],
)
def test_the_broker_reads_a_url_as_every_other_client_does(guarded, url):
    url = url.format(password=IN_A_URL, **guarded)
    with closing(Broker(Settings(redis_url=url))) as broker, redis.Redis.from_url(url) as client:
        broker.wake(Task.NOTIFY)
        assert list(client.info("keyspace")) == ["db2"]
        assert b"notify" in client.lpop(SHORT_QUEUE)


@pytest.mark.parametrize(
    "url",
    [
        "rediss://:{password}@localhost:{tls}/0",
        "rediss://:{password}@127.0.0.1:{tls}/0?ssl_ca_certs={pem}",
    ],
    ids=["another authority", "another name"],
)
def test_a_certificate_that_does_not_hold_is_refused(guarded, url, tmp_path):
    settings = Settings(tmp_path, redis_url=url.format(password=IN_A_URL, **guarded))
    with (
        create_celery(settings).connection_for_write() as connection,
        pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED"),
    ):
        connection.ensure_connection(max_retries=0)
