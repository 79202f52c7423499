# Prometheus rules for a scrape job named `slackwater`: see docs/monitoring.md.
# Every API process reports the same figures, so the rules take the largest and never the sum.
groups:
  - name: slackwater
    rules:
      - alert: SlackwaterChatOverBound
        # The whole interval is over the bound, so that chance pages nobody.
        expr: max by (backend) (slackwater_chat_slowdown_low / slackwater_chat_slowdown_bound) > 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Chat on {{ $labels.backend }} is over its bound while batch work runs.
          description: Stop the batch work with `slackwater hold {{ $labels.backend }}`, then read `slackwater report --since 1h`.

      - alert: SlackwaterDown
        expr: max by (job) (up{job="slackwater"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Slackwater API can be scraped.
          description: The API or its database is down, or the scraper's key is refused. `/readyz` says which.

      - alert: SlackwaterPartDown
        expr: min without (instance) (slackwater_part_up{part!="backends"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No answer from Slackwater's {{ $labels.part }}.
          description: Batches wait until it is back, and their windows keep running.

      - alert: SlackwaterBatchMayCrashEngine
        expr: max without (instance) (slackwater_held_batches) > 0
        labels: {severity: critical}
        annotations:
          summary: A batch is held, since its requests were open at two crashes of an engine.
          description: "`slackwater suspects` names the lines, and releases or fails them."

      - alert: SlackwaterBackendDown
        expr: |
          max without (instance) (slackwater_backend_up) == 0
            and max without (instance) (slackwater_backend_active) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The backend {{ $labels.backend }} does not answer Slackwater.
          description: "`slackwater backends` gives the cause."

      - alert: SlackwaterTooFewDispatchers
        expr: |
          0 < max without (instance) (slackwater_dispatcher_slots)
            < max without (instance) (
              sum without (backend) (slackwater_backend_active * slackwater_backend_up)
            )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The workers cannot feed every backend.
          description: Start another worker, or raise `--dispatchers`.

      - alert: SlackwaterNoProgress
        expr: |
          max without (instance) (sum without (queue_class) (slackwater_queued_requests)) > 0
            and max without (instance) (
              sum without (backend) (increase(slackwater_answers_total[30m]))
            ) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Requests are waiting, and none has been answered for half an hour or more.
          description: "`slackwater status` says why a batch waits. A forgotten hold or pause counts too."

      - alert: SlackwaterBatchLate
        expr: max by (tenant) (slackwater_tenant_batches{outlook="late"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A batch of {{ $labels.tenant }} is likely to miss its deadline.
          description: "`slackwater status` says why. Add replicas, or move its deadline or class."

      - alert: SlackwaterBatchStuck
        expr: max without (instance) (slackwater_stuck_batches) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Workers keep failing to read or to finalize a batch.
          description: The file store may be full. The workers' log has the cause.

      - alert: SlackwaterContractRegression
        expr: max without (instance) (slackwater_contract_regressions) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The live contract does worse than the one before it.
          description: "`slackwater contract show` has the figures, and `slackwater contract rollback` undoes it."
