# Set the image, the brokers and the bucket. Then create the secret, which this file omits:
#   kubectl create secret generic streamnb \
#     --from-literal=STREAMNB_SERVE_SCORE_TOKEN="$(openssl rand -hex 24)" \
#     --from-literal=STREAMNB_SERVE_ADMIN_TOKEN="$(openssl rand -hex 24)" \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=... \
#     --from-literal=AWS_REGION=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamnb
data:
  streamnb.toml: |
    [model]
    target = "category"
    traits = ["age", "sex", "relation", "location"]
    factors = [["age", "sex"]]

    [events]
    lines = "items"
    id = "basket_id"

    [kafka]
    bootstrap_servers = "kafka:9092"
    topics = ["purchases"]

    [snapshots]
    url = "s3://models/streamnb"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: streamnb-worker
spec:
  replicas: 2 # at most one per partition
  selector:
    matchLabels: { app: streamnb, role: worker }
  template:
    metadata:
      labels: { app: streamnb, role: worker }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # their STREAMNB_* variables would be parsed as settings
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: streamnb
          image: streamnb:0.2.0
          args: [consume, --host, 0.0.0.0, --port, "8000"]
          envFrom:
            - secretRef: { name: streamnb }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          resources: # no CPU limit, because throttling increases query latency
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 3Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/streamnb, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: streamnb } }
        - { name: tmp, emptyDir: { sizeLimit: 256Mi } }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: streamnb-server
spec:
  replicas: 2
  selector:
    matchLabels: { app: streamnb, role: server }
  template:
    metadata:
      labels: { app: streamnb, role: server }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # their STREAMNB_* variables would be parsed as settings
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: streamnb
          image: streamnb:0.2.0
          args: [serve, --host, 0.0.0.0, --port, "8000"]
          envFrom:
            - secretRef: { name: streamnb }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          resources: # no CPU limit, because throttling increases query latency
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 3Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/streamnb, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: streamnb } }
        - { name: tmp, emptyDir: { sizeLimit: 256Mi } }
---
apiVersion: v1
kind: Service
metadata:
  name: streamnb
spec:
  selector: { app: streamnb, role: server }
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streamnb-server
spec:
  minAvailable: 1
  selector:
    matchLabels: { app: streamnb, role: server }
