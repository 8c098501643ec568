# Each role follows its load, behind two routers. docs/scaling.md replays a day of traffic on it.
model: Qwen/Qwen3-32B-FP8
router:
  replicas: 2
prefill:
  replicas: 4
decode:
  replicas: 2
autoscale:
  first_token_ms: 3000
  per_token_ms: 50
  prefill: {min: 1, max: 16}
  decode: {min: 1, max: 16}
  window_seconds: 15
