# One DGX with eight 80 GB GPUs: kvspan serve examples/dgx.yaml
# This example has not been run on a DGX.
model: Qwen/Qwen3.5-35B-A3B
max_model_len: 131072
max_batch_tokens: 4096
prefill:
  replicas: 2
  tp: 2
  cache_size: 24GiB
  host_cache_size: 64GiB
decode:
  tp: 4
  dcp: 2  # the model has two KV heads, so without DCP four ranks would cache each head twice
  cache_size: 48GiB
transfer:
  staging_size: 2GiB
router:
  host: 0.0.0.0
  api_key: ${KVSPAN_API_KEY}  # export it first; the client commands read the same variable
