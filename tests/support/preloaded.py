"""What each process of a service would load or prepare by itself. The fork server does it once."""

import gc
from importlib import import_module

from sqlalchemy.orm import configure_mappers

from app import main
from slackwater._cli.registry import COMMANDS

for module in (
    COMMANDS["serve"].module,
    *("psycopg", "pytest", "kombu.transport.redis", "celery.apps.worker", "celery.app.trace"),
    *("celery.concurrency.prefork", "celery.worker.consumer", "celery.worker.control"),
    # Each process of Celery's pool parses a line of C, to die with its parent.
    "cffi.cparser",
):
    import_module(module)
configure_mappers()
for route in main._routes().routes:
    route.matches({"type": "http", "method": "GET", "path": "/nowhere"})
gc.freeze()
