# tracyd on every node of a cluster. Set the image and the endpoint, and run `kubectl apply -f daemonset.yaml`.
apiVersion: v1
kind: Namespace
metadata:
  name: tracyd
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tracyd
  namespace: tracyd
data:
  tracyd.toml: |
    access = "group"

    [[rule]]
    all = true
    profile = true

    [otlp]
    endpoint = "http://collector.observability:4318"

    [metrics]
    listen = "0.0.0.0:9464"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tracyd
  namespace: tracyd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tracyd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tracyd
    spec:
      # tracyd profiles the processes of its own pid namespace.
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: tracyd
          image: registry.example/tracyd:latest
          command: [tracyd, serve]
          env:
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # The pod has a host name of its own.
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: host.name=$(NODE),k8s.node.name=$(NODE)
          securityContext:
            privileged: true
          ports:
            - name: metrics
              containerPort: 9464
          readinessProbe:
            httpGet:
              path: /metrics
              port: metrics
          resources:
            requests:
              cpu: 20m
              memory: 200Mi
            limits:
              memory: 1Gi
          volumeMounts:
            - name: config
              mountPath: /etc/tracyd
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: tracyd
