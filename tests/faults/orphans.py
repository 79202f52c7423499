"""Once every file has been deleted and the service has stopped, nothing may remain of either."""

import psutil

from tests.faults import processes
from tests.faults.aiming import until

# What a killed process was writing is kept for a day, in case it is only slow.
_A_DAY_PASSES = "UPDATE files SET expires_at = expires_at - 86400 WHERE NOT ready RETURNING id"
_TABLES = ("files", "lanes", "requests", "suspects")


def wait_until_none_is_stored(service, seconds=60):
    def remains():
        rows = {table: service.ask(f"SELECT count(*) FROM {table}") for table in _TABLES}
        counted = [f"{found} rows of {table}" for table, found in rows.items() if found != [(0,)]]
        return counted + service.stored()

    until(lambda: service.ask(_A_DAY_PASSES) is not None, "the database")
    until(lambda: not remains(), lambda: f"the removal of {remains()}", seconds, every=0.5)


def end_processes(folder, complain, seconds=10):
    _, orphans = psutil.wait_procs(processes.started_in(folder), timeout=seconds)
    for orphan in filter(processes.is_alive, orphans):
        complain(f"Process {orphan.pid} outlived the service: {orphan.cmdline()}")
    processes.kill(orphans)
