"""Wake-ups for the workers. Any may be lost or doubled: the reconciler repeats them from SQL."""

import logging
from enum import StrEnum
from typing import Any
from urllib.parse import quote, urlsplit

from celery import Celery
from kombu.transport import TRANSPORT_ALIASES
from redis import ConnectionPool

from app.settings import Settings

log = logging.getLogger(__name__)

SHORT_QUEUE = "slackwater.short"
DISPATCH_QUEUE = "slackwater.dispatch"

_SQL_TRANSPORT = "slackwater"
TRANSPORT_ALIASES[_SQL_TRANSPORT] = "app.infra.sql_transport:Transport"


class Task(StrEnum):
    INGEST = "ingest"
    """Takes a batch's id."""
    DISPATCH = "dispatch"
    """Takes a backend's name."""
    FINALIZE = "finalize"
    """Takes a batch's id."""
    NOTIFY = "notify"
    """Delivers the webhooks that are due."""
    CLEAN_UP = "clean_up"
    FIND_MODELS = "find_models"
    """Asks the backends for the models of running batches that none of them lists any more."""


def kombu_address(redis_url: str) -> tuple[str, dict[str, Any] | None]:
    """The URL and the TLS options with which Kombu connects just as redis-py does.

    Left to itself, Kombu verifies no certificate, and fails on most of a URL's options.
    """
    given = ConnectionPool.from_url(redis_url).connection_kwargs
    user, password = (quote(given.get(name, ""), safe="") for name in ("username", "password"))
    login, number = f"{user}:{password}@" if user or password else "", given.get("db", 0)
    if "path" in given:
        return f"redis+socket://{login}{quote(given['path'])}?virtual_host={number}", None
    place = urlsplit(redis_url).netloc.rpartition("@")[2]
    tls = {name: value for name, value in given.items() if name.startswith("ssl_")}
    verified = {"ssl_cert_reqs": "required", "ssl_check_hostname": True} | tls
    return f"redis://{login}{place}/{number}", verified if redis_url.startswith("rediss") else None


def create_celery(settings: Settings) -> Celery:
    celery = Celery("slackwater", set_as_current=False)
    if settings.redis_url:
        url, tls = kombu_address(settings.redis_url)
        celery.conf.update(
            broker_url=url,
            broker_use_ssl=tls,
            broker_transport_options={
                "socket_timeout": 10,
                "socket_connect_timeout": 5,
                "health_check_interval": 10,
            },
            worker_disable_prefetch=True,
        )
    else:
        celery.conf.update(
            broker_url=f"{_SQL_TRANSPORT}://",
            # A file of its own keeps the polling away from the database's one writer.
            broker_transport_options={"path": str(settings.data_dir.absolute() / "wake-ups.db")},
        )
    celery.conf.update(
        task_default_queue=SHORT_QUEUE,
        task_routes={Task.DISPATCH.value: {"queue": DISPATCH_QUEUE}},
        task_ignore_result=True,
        # Leases in SQL recover lost work. A late acknowledgement would run long tasks twice.
        task_acks_late=False,
        task_publish_retry_policy={"max_retries": 1},
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
    )
    return celery


class Broker:
    def __init__(self, settings: Settings) -> None:
        self._celery = create_celery(settings)

    def wake(self, task: Task, *args: str) -> None:
        """Call it after the commit. It never raises."""
        try:
            self._celery.send_task(task.value, args)
        except Exception as error:
            log.warning("Could not wake a worker for %s, and will try again: %s", task, error)

    def close(self) -> None:
        self._celery.close()
