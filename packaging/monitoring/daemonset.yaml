# Runs `rdmakit watch` on each node, and serves its metrics on the node's TCP port 18522.
# Set the image to one that has /usr/bin/rdmakit, and the selector to the label of your RDMA nodes.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rdmakit-watch
  labels:
    app.kubernetes.io/name: rdmakit-watch
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rdmakit-watch
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rdmakit-watch
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "18522"
    spec:
      # Node Feature Discovery sets this label.
      nodeSelector:
        feature.node.kubernetes.io/rdma.capable: "true"
      # A node that is tainted for a fault, or kept for GPU jobs, must be watched too.
      tolerations:
        - operator: Exists
      # The ports' interfaces and counters show only in the node's own network namespace.
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: watch
          image: registry.example.com/rdmakit:0.1.0
          command: [/usr/bin/rdmakit, watch, --quiet, --listen, ":18522"]
          ports:
            - name: metrics
              containerPort: 18522
          readinessProbe:
            httpGet:
              path: /metrics
              port: metrics
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
            limits:
              memory: 128Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
