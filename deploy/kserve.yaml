# Never applied to a cluster: see docs/deploying.md. Set the image and STORAGE_URI.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: model
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 4
    # A little past the server's --timeout. Knative also gives a stopping pod this long to answer
    # the requests that it has accepted.
    timeout: 130
    containers:
      - name: kserve-container
        image: serrate:latest
        imagePullPolicy: IfNotPresent
        command: [serve-engine, /mnt/models/model.engine, --host, 0.0.0.0, --port, "8080"]
        env:
          # KServe puts this folder, which holds model.engine, at /mnt/models.
          - name: STORAGE_URI
            value: pvc://engines/current
          - name: PROTOCOL
            value: v2
        ports:
          - containerPort: 8080
            protocol: TCP
        livenessProbe:
          httpGet: {path: /v2/health/live, port: 8080}
          initialDelaySeconds: 10
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8080}
          timeoutSeconds: 5
        resources:
          requests: {cpu: "2", memory: 8Gi}
          limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
