# Millions of short extractions for several teams. Throughput matters, and chat can spare a little.

bound:
  slowdown: 1.5

classes:
  interactive: {intent: A person is waiting., traffic: gateway, priority: 0}

  batch:
    intent: Extraction that a pipeline waits for.
    priority: 10
    min_share: 0.2
    order: fair # tenants share by tokens, so ten lines never wait behind a million
    limits:
      default_max_tokens: 256
      max_tokens: 1024 # an answer that runs away costs this much at most
      timeout_seconds: 600
      queued_tokens: 2000000000
    when_full: {action: queue, queue_limit: 50, retry_after_seconds: 120}

  background:
    intent: Backfills of old documents.
    priority: 20
    min_share: 0.1 # it moves even while `batch` never runs dry
    limits: {max_tokens: 1024, queued_tokens: 10000000000}
    when_full: {action: reject, retry_after_seconds: 3600}

requests:
  media_hosts: [scans.example.com] # the engine fetches images from here and nowhere else

evidence:
  max_slowdown: 1.75
  min_harvest: 0.2
  workload: {chat_load: 0.2, batch_prompt_tokens: 600, batch_output_tokens: 60}
