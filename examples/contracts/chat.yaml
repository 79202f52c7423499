# Chat comes first. People wait on this engine all day, and batch work takes only what they would
# not notice. Check it with `slackwater contract validate`, then `slackwater contract apply`.

bound:
  slowdown: 1.15 # tighter than the default 1.25, at the price of some harvest

timetable:
  time_zone: Europe/Berlin
  periods:
    - {hours: 22:00-06:00, bound: {slowdown: 1.5}} # few people chat at night
    # - {days: [mon], hours: 09:00-11:00, hold: true} # no batch work in the week's busiest hours

prefill:
  slice_tokens: 256 # a chat never waits behind more of a batch prompt than this
  long_prompt_tokens: 256

# Declarations. Slackwater cannot set these; `contract show` prints them as vLLM's flags.
backends:
  "*":
    scheduling_policy: priority
    enable_prefix_caching: true
    enable_chunked_prefill: true

evidence:
  required: true # no change goes live without a passing report
  max_slowdown: 1.3 # percentiles of 200 chats are noisy, so leave room above the bound
  workload: {chat_load: 0.4, chat_prompt_tokens: 200, chat_output_tokens: 100}
