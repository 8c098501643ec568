# Each role follows its load. docs/scaling.md replays a day of traffic on this deployment.
model: Qwen/Qwen3-32B-FP8
router:
  disaggregate: always
  policy: least_loaded  # That trace has no shared prefixes.
prefill:
  replicas: 3
decode:
  replicas: 3
autoscale:
  first_token_ms: 3000
  per_token_ms: 50
  prefill: {min: 1, max: 32}
  decode: {min: 1, max: 32}
  utilization: 0.92
  window_seconds: 2  # That day lasts under four minutes. For real traffic, leave this out.
