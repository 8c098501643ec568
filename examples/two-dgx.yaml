# Two DGX nodes with eight 80 GB GPUs each, one for prefill and one for decode:
#   kvspan launch hosts examples/two-dgx.yaml --hosts dgx1,dgx2
#   kvspan launch slurm examples/two-dgx.yaml --nodes 2 --gpus-per-node 8
# This example has not been run on DGX nodes.
model: Qwen/Qwen3-Next-80B-A3B-Thinking
max_model_len: 131072
max_batch_tokens: 8192
prefill:
  replicas: 2
  tp: 4
  cache_size: 20GiB
  host_cache_size: 64GiB
  node_labels: {kvspan/node: "0"}
decode:
  tp: 8
  dcp: 4
  cache_size: 44GiB
  node_labels: {kvspan/node: "1"}
transfer:
  staging_size: 2GiB
  require_rdma: true
router:
  host: 0.0.0.0
  api_key: ${KVSPAN_API_KEY}  # export it first; the client commands read the same variable
