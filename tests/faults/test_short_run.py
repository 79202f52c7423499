import shutil
import tempfile
from pathlib import Path

import pytest

from tests.faults.run import Run, faults_of
from tests.faults.stacks import STACKS

pytestmark = [pytest.mark.faults, pytest.mark.timeout(900)]


@pytest.mark.parametrize("stack", STACKS)
def test_the_promises_hold_under_each_kind_of_fault(stack):
    # Not `tmp_path`, which PostgreSQL's user cannot reach.
    folder = Path(tempfile.mkdtemp(prefix=f"faults-{stack}-"))
    faults = faults_of(stack)

    report = Run(stack, seed=1, folder=folder).perform(faults, len(faults), answers=1000)

    assert report.breaches == [], f"the logs are in {folder}"
    assert report.landed == {fault.name: 1 for fault in faults}
    assert report.answers and report.batches["completed"] and report.batches["cancelled"]
    assert report.flex["answered"] and report.answers_by_plugin and report.table_rows
    shutil.rmtree(folder)
