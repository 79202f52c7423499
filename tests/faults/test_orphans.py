"""The search for orphans finds one of each kind, and nothing in a service that has none."""

import shutil
import subprocess
from contextlib import closing

import pytest

from app.files.service import Draft
from app.infra.services import Services
from app.settings import Settings
from tests.faults import orphans
from tests.faults.aiming import Stuck
from tests.faults.stacks import Embedded
from tests.faults.volume import Volume


@pytest.fixture
def service(tmp_path, empty_data_dir):
    """Not running, with a new data folder where its volume would be."""
    shutil.copytree(empty_data_dir, tmp_path / "volume/data")
    return Embedded(tmp_path, [], pytest.fail)


def test_a_file_in_the_store_is_found(service, tmp_path):
    orphans.wait_until_none_is_stored(service, seconds=0)
    (tmp_path / "volume/data/store/results/batch_1").mkdir(parents=True)
    with pytest.raises(Stuck, match="store/results/batch_1"):
        orphans.wait_until_none_is_stored(service, seconds=0)


def test_a_row_is_found(service, tmp_path):
    with closing(Services.open(Settings(data_dir=tmp_path / "volume/data"))) as services:
        Draft(services, "default")
    with pytest.raises(Stuck, match="rows of files"):
        orphans.wait_until_none_is_stored(service, seconds=0)


def test_a_process_of_the_run_is_found_and_ended_and_no_other(tmp_path):
    complaints = []
    with (
        (tmp_path / "serve.log").open("w") as log,
        subprocess.Popen(["cat"], cwd=tmp_path, stdin=subprocess.PIPE, stderr=log) as orphan,
        subprocess.Popen(["cat"], cwd=tmp_path, stdin=subprocess.PIPE) as bystander,
    ):
        orphans.end_processes(tmp_path, complaints.append, seconds=0)
        assert (orphan.wait(30), bystander.poll()) == (-9, None)
    assert complaints == [f"Process {orphan.pid} outlived the service: ['cat']"]


def test_only_a_volume_of_the_runs_own_is_filled(tmp_path):
    with pytest.raises(AssertionError, match="own volume"):
        Volume(tmp_path).fill()
    assert not any(tmp_path.iterdir())
