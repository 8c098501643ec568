# For KubeRay 1.5.1 or later: kubectl apply -f examples/rayjob.yaml
# Replace YOUR_IMAGE with an image that has kvspan, and set your own API key.
# This example has not been run on Kubernetes.
apiVersion: v1
kind: Secret
metadata:
  name: kvspan-settings
stringData:
  cluster.yaml: |
    model: Qwen/Qwen3.5-35B-A3B
    max_model_len: 131072
    max_batch_tokens: 4096
    prefill: {tp: 2, cache_size: 24GiB, node_labels: {role: prefill}}
    decode: {tp: 4, dcp: 2, cache_size: 48GiB, node_labels: {role: decode}}
    transfer: {staging_size: 2GiB}
    cluster: {start_seconds: 900}
    router:
      host: 0.0.0.0
      api_key: REPLACE WITH A KEY  # kvspan refuses this placeholder
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kvspan
spec:
  entrypoint: kvspan serve /etc/kvspan/cluster.yaml
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "60"}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {kvspan: router}
        spec:
          containers:
            - name: ray
              image: &image YOUR_IMAGE
              env: &environment
                - {name: RAY_worker_niceness, value: "0"}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: settings, mountPath: /etc/kvspan, readOnly: true}
          volumes:
            - name: settings
              secret: {secretName: kvspan-settings}
    workerGroupSpecs:
      - groupName: prefill
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        labels: {role: prefill}
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: *image
                env: *environment
                securityContext: &locking
                  capabilities: {add: [IPC_LOCK]}
                resources:
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "2"}
      - groupName: decode
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        labels: {role: decode}
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: *image
                env: *environment
                securityContext: *locking
                resources:
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "4"}
---
apiVersion: v1
kind: Service
metadata:
  name: kvspan
spec:
  selector: {kvspan: router}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
