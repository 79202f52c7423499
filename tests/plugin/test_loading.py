"""The plugin in a vLLM whose internals have all moved. It needs no real one."""

import subprocess
import sys

VLLM = """
__version__ = "9.0.0"

class Moved:
    def __init__(self, config, size):
        self.size = size

class SchedulerConfig:
    scheduler_cls = "slackwater_vllm.Scheduler"

    def get_scheduler_cls(self):
        import pkgutil
        return pkgutil.resolve_name(self.scheduler_cls) if self.scheduler_cls else Moved

class Config:
    scheduler_config = SchedulerConfig()
"""
ENGINE = """
import vllm

config = vllm.Config()
scheduler = config.scheduler_config.get_scheduler_cls()(config=config, size=3)
assert type(scheduler) is vllm.Moved and vars(scheduler) == {"size": 3}
"""


def test_the_flag_gives_the_stock_scheduler_and_the_log_says_why(tmp_path):
    (tmp_path / "vllm.py").write_text(VLLM)
    ran = subprocess.run(
        [sys.executable, "-c", ENGINE], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    for named in (
        "vLLM 9.0.0 has its stock scheduler",
        "vllm.v1.request:Request",
        "Moved.schedule",
    ):
        assert named in ran.stderr
