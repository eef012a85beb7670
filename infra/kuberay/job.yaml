# A sweep on the cluster of cluster.yaml, with the code in the image. Applying it again under another name resumes it.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: dcff-ablation}
spec:
  clusterSelector: {ray.io/cluster: satdet}
  entrypoint: python -m ray_jobs sweep dcff_ablation --data s3://YOUR-BUCKET/xview
  submitterPodTemplate:
    metadata: {labels: {app.kubernetes.io/name: satdet-submitter}}
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: satdet:0.7.0
          env: [{name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: satdet, key: auth_token}}}]
