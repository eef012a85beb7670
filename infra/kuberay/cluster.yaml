# For KubeRay 1.6 or later. Set the image, the bucket and MLflow's address, then: kubectl apply -f cluster.yaml
# Reach it with: kubectl port-forward service/satdet-head-svc 8265
# The operator puts the token in the secret `satdet`, under auth_token.
apiVersion: v1
kind: ConfigMap
metadata: {name: satdet}
data:
  SATDET_HOME: s3://YOUR-BUCKET/satdet
  # Start that server with --allowed-hosts mlflow:5000, or it refuses this address.
  MLFLOW_TRACKING_URI: http://mlflow:5000
---
# Give it the bucket through your cloud's workload identity, so that there is no key to leak.
apiVersion: v1
kind: ServiceAccount
metadata: {name: satdet}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: satdet}
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        serviceAccountName: satdet
        restartPolicy: Never
        containers:
          - name: ray-head
            image: &image satdet:0.7.0
            envFrom: &settings [{configMapRef: {name: satdet}}]
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: satdet
          restartPolicy: Never
          # Ray drains the node for 30 s after SIGTERM, in which a training writes its checkpoint.
          terminationGracePeriodSeconds: 45
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: *image
              envFrom: *settings
              resources:
                requests: {cpu: "40", memory: 150Gi, nvidia.com/gpu: "4", ephemeral-storage: 40Gi}
                limits: {cpu: "40", memory: 150Gi, nvidia.com/gpu: "4"}
---
# Only the cluster's own pods, its jobs' submitters and the operator may connect. Port forwarding is not affected.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: satdet}
spec:
  podSelector: {matchLabels: {ray.io/cluster: satdet}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {ray.io/cluster: satdet}}
        - podSelector: {matchLabels: {app.kubernetes.io/name: satdet-submitter}}
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}
