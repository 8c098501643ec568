# Four DGX Spark nodes. Each has one GPU, so a worker at TP 4 spans them all, and the two workers
# share every GPU through MPS. Name the ConnectX port's interface, or the slow Ethernet is used:
#   kvspan launch hosts examples/four-sparks.yaml --hosts s1,s2,s3,s4 --interface enp1s0f0np0
# This example has not been run on DGX Spark nodes.
model: Qwen/Qwen3.5-35B-A3B
max_model_len: 131072
max_batch_tokens: 2048
prefill:
  tp: 4
  cache_size: 16GiB
decode:
  tp: 4
  cache_size: 40GiB
transfer:
  staging_size: 1GiB
  require_rdma: true
cluster:
  mps: true
router:
  host: 0.0.0.0
  api_key: ${KVSPAN_API_KEY}  # export it first; the client commands read the same variable
