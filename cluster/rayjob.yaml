# A KubeRay job. A retry gets a new cluster and runs the same command, which resumes from the bucket.
# Replace YOUR_IMAGE (built from docker/Dockerfile) and YOUR_BUCKET. The secret distlm holds the environment:
# MLFLOW_TRACKING_URI, _USERNAME and _PASSWORD, and the AWS_* variables unless the pods have a role.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy  # It has no effect unless the cluster's network plugin enforces such policies.
metadata:
  name: distlm
spec:
  podSelector: {matchLabels: {distlm-cluster: distlm}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {distlm-cluster: distlm}}}]
    # KubeRay's operator and the job's submitter need the dashboard, which asks for Ray's token.
    - from:
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}
        - podSelector: {matchLabels: {job-name: distlm}}
      ports: [{protocol: TCP, port: 8265}]
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distlm
spec:
  # Each pod has one worker, so keep parallel.threads at a pod's CPUs, and max_workers at maxReplicas.
  entrypoint: >-
    distlm train s3://YOUR_BUCKET/data --run s3://YOUR_BUCKET/runs/first recipe=large
    parallel.threads=8 parallel.min_workers=2 parallel.max_workers=4 ray.wait_seconds=900
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "120"}
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        metadata: {labels: {distlm-cluster: distlm}}
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray
              image: YOUR_IMAGE
              envFrom: [{secretRef: {name: distlm}}]
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: {labels: {distlm-cluster: distlm}}
          spec:
            securityContext: {runAsNonRoot: true}
            containers:
              - name: ray
                image: YOUR_IMAGE
                envFrom: [{secretRef: {name: distlm}}]
                resources:
                  requests: {cpu: "8", memory: 16Gi}
                  limits: {cpu: "8", memory: 16Gi}
