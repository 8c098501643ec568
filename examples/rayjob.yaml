# For KubeRay 1.5.1 or later: kubectl apply -f examples/rayjob.yaml
# Before that:
# - Replace YOUR_IMAGE with an image built from kvspan's Dockerfile.
# - Replace rdma/rdma_shared_device_a with the resource that your RDMA device plugin offers.
#   Without RDMA, remove it and require_rdma.
# - Create the key: kubectl create secret generic kvspan-key --from-file=api-key=FILE
#   The file must not end in a line break.
# This example has not been run on Kubernetes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvspan-settings
data:
  cluster.yaml: |
    model: Qwen/Qwen3.5-35B-A3B
    max_model_len: 131072
    max_batch_tokens: 4096
    prefill: {tp: 2, cache_size: 24GiB, node_labels: {role: prefill}}
    decode: {tp: 4, dcp: 2, cache_size: 48GiB, node_labels: {role: decode}}
    transfer: {staging_size: 2GiB, require_rdma: true}
    cluster: {start_seconds: 900}
    router:
      host: 0.0.0.0
      api_key: ${KVSPAN_API_KEY}
---
# The hub's cache, which all pods share. The head downloads the model once, and restarts reuse it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvspan-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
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
          securityContext: &ownership {fsGroup: 1000}  # lets the image's user write the models
          containers:
            - name: ray
              image: &image YOUR_IMAGE
              env:
                - &niceness {name: RAY_worker_niceness, value: "0"}
                - &cache {name: HF_HOME, value: /models}
                - name: KVSPAN_API_KEY
                  valueFrom:
                    secretKeyRef: {name: kvspan-key, key: api-key}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: settings, mountPath: /etc/kvspan, readOnly: true}
                - &mount {name: models, mountPath: /models}
          volumes:
            - name: settings
              configMap: {name: kvspan-settings}
            - &models
              name: models
              persistentVolumeClaim: {claimName: kvspan-models}
    workerGroupSpecs:
      - groupName: prefill
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        labels: {role: prefill}
        rayStartParams: {}
        template:
          spec:
            securityContext: *ownership
            volumes: [*models]
            containers:
              - name: ray
                image: *image
                env: [*niceness, *cache]
                volumeMounts: [*mount]
                securityContext: &locking  # RDMA pins memory
                  runAsUser: 0  # an added capability takes effect only for root
                  capabilities: {add: [IPC_LOCK]}
                resources:
                  limits:
                    cpu: "16"
                    memory: 128Gi
                    nvidia.com/gpu: "2"
                    rdma/rdma_shared_device_a: "1"
      - groupName: decode
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        labels: {role: decode}
        rayStartParams: {}
        template:
          spec:
            securityContext: *ownership
            volumes: [*models]
            containers:
              - name: ray
                image: *image
                env: [*niceness, *cache]
                volumeMounts: [*mount]
                securityContext: *locking
                resources:
                  limits:
                    cpu: "32"
                    memory: 256Gi
                    nvidia.com/gpu: "4"
                    rdma/rdma_shared_device_a: "1"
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
