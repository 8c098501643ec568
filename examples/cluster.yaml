# A laptop, with or without a GPU: kvspan serve examples/cluster.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_model_len: 4096
prefill:
  cache_size: 512MiB
decode:
  block_size: 32
  cache_size: 1GiB
router:
  http_port: 8000
  grpc_port: 50051
