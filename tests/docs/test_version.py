import tomllib

from slackwater_vllm.report import VERSION
from tests.support.manual import ROOT


def test_the_three_distributions_have_one_version():
    files = [ROOT / folder / "pyproject.toml" for folder in (".", "client", "plugin")]
    versions = [tomllib.loads(file.read_text())["project"]["version"] for file in files]
    assert versions == [VERSION] * 3
