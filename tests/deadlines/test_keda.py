"""The KEDA example, against models that were generated from KEDA's own resource definition."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.servers import find_program

pytestmark = pytest.mark.scaled_out

EXAMPLE = (Path(__file__).parents[2] / "examples/keda.yaml").read_text()
# The models drop a field that the schema lacks, so it is missing from what comes back.
ROUND_TRIP = """
import sys
from cloudcoil.models.keda.v1alpha1 import ScaledObject
for line in sys.stdin:
    print(ScaledObject.model_validate_json(line, strict=True).model_dump_json(
        by_alias=True, exclude_unset=True))
"""


def test_the_example_fits_the_schema_and_a_misspelt_one_does_not():
    right, wrong = map(yaml.safe_load, (EXAMPLE, EXAMPLE.replace("cooldownPeriod", "coolDown")))
    command, given = (
        [find_program("keda-python"), "-c", ROUND_TRIP],
        map(json.dumps, (right, wrong)),
    )
    ran = subprocess.run(command, input="\n".join(given), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    kept, dropped = map(json.loads, ran.stdout.splitlines())
    assert (kept, dropped == wrong) == (right, False)


def test_its_queries_give_one_value_though_two_processes_report(tmp_path, http):
    served = set(re.findall(r"^# TYPE (\w+)", http.get("/metrics").text, re.M))
    names = re.findall(r"slackwater_\w+", EXAMPLE)
    assert set(names) <= served
    series = [
        {"series": f'{name}{{model="{model}",instance="{n}"}}', "values": str(hours)}
        for name in names
        for model, hours in (("llama", 3), ("", 1), ("other", 50))
        for n in (1, 2)
    ]
    checks = [
        {"expr": trigger["metadata"]["query"], "exp_samples": [{"labels": "{}", "value": hours}]}
        for trigger, hours in zip(yaml.safe_load(EXAMPLE)["spec"]["triggers"], (4, 3), strict=True)
    ]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (suite := tmp_path / "suite.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    subprocess.run([find_program("promtool"), "test", "rules", suite], check=True)
