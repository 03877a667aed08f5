# For KubeRay 1.5.1 or later: one run on a cluster of its own, whose GPU pods start when distquant asks for them.
# Set the image, the command and a storage class that many nodes can write, then see docs/ray.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distquant-data
spec:
  accessModes: [ReadWriteMany]
  storageClassName: shared
  resources:
    requests:
      storage: 500Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distquant
spec:
  # A Ray job inherits OMP_NUM_THREADS=1, which would hold every worker to one thread.
  entrypoint: >-
    env -u OMP_NUM_THREADS python -m distquant quantize Qwen/Qwen2.5-7B-Instruct
    --out /data/runs/qwen --ray auto --device cuda --workers 4 --resource-timeout 1800
  backoffLimit: 2 # A retry resumes from the volume.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The head runs the command, and no worker.
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/distquant:0.3.0 # Build it from launch/Dockerfile.
              env: &env
                - name: HF_HOME
                  value: /data/huggingface
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: data, mountPath: /data}
          volumes: &volumes
            - name: data
              persistentVolumeClaim: {claimName: distquant-data}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
