"""The two parts of vLLM's API server that matter here: its queue limits, and our stat logger."""

import json
from types import SimpleNamespace

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.stats import IterationStats

from slackwater_vllm.engine.metrics import StatLogger
from slackwater_vllm.report import REPORT_PREFIX
from tests.plugin.real.building import HAS_QUEUE_LIMITS


class ApiServer:
    def __init__(self, config, stock):
        self.reports, self.refused = [], []
        self._vllm_config, self._config = config, config.scheduler_config
        self._limits = SimpleNamespace(**vars(self._config))
        self._logger = None if stock else StatLogger(config)
        self._open, self._prefilling = {}, set()
        self._unheard = set()
        """Those that came since the last step ended, which stock vLLM would count too."""

    def admits(self, ask, is_batch):
        if self._refuses(self._config, self._open):
            self.refused.append(ask.name)
            if self.reports and self.reports[-1]["gauges"]["active"]:
                counted = [
                    name for name in self._open if name in self._unheard or not is_batch(name)
                ]
                assert self._refuses(self._limits, counted), "refused because of held batch work"
            return False
        self._open[ask.name] = len(ask.prompt)
        self._prefilling.add(ask.name)
        # New settings can turn any open request into batch work.
        self._unheard.update(self._open if ask.settings else [ask.name])
        return True

    def answered(self, name, finished):
        self._prefilling.discard(name)
        if finished:
            self._open.pop(name, None)

    def record(self, stats):
        carrier = stats.waiting_lora_adapters
        self.reports += [json.loads(key.removeprefix(REPORT_PREFIX)) for key in carrier]
        if self._logger:
            self._logger.record(stats, IterationStats())
        assert not carrier

    def stepped(self):
        self._unheard.clear()

    def _refuses(self, limits, names):
        if not HAS_QUEUE_LIMITS:
            return False
        reasons, tokens = [], sum(self._open[name] for name in names if name in self._prefilling)
        server = SimpleNamespace(
            scheduler_config=limits,
            vllm_config=self._vllm_config,
            admission_stats=None,
            get_num_unfinished_requests=lambda: len(names),
            get_num_queued_tokens=lambda: tokens,
            _record_admission_rejection=reasons.append,
        )
        try:
            AsyncLLM.check_admission(server)
        except Exception:
            if not reasons:
                raise
        return bool(reasons)
