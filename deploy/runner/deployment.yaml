# Runners for a pool; see docs/pool.md. It expects:
#   the ConfigMap `runner-fleet`, with fleet.toml, its prompts and the link's ca_file
#   the Secret `boardmate-runner`, with the link's token and the model's key, and never the tracker's credential
apiVersion: apps/v1
kind: Deployment
metadata:
  name: boardmate-runner
  namespace: boardmate
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0} # new pods take work while the old ones drain
  selector:
    matchLabels: {app.kubernetes.io/name: boardmate-runner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: boardmate-runner}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9466"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostUsers: false # a user namespace for the pod, which an unmasked /proc requires
      terminationGracePeriodSeconds: 3600 # for the drain; what is left then moves to other pods
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
      containers:
        - name: runner
          image: registry.example.org/boardmate:0.1.0
          args: [runner, --slots, "4", --state-dir, /var/lib/boardmate/runner, --host, 0.0.0.0]
          envFrom:
            - secretRef: {name: boardmate-runner}
          ports:
            - {name: metrics, containerPort: 9466}
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
          resources: # for four agents and their builds
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            # Bubblewrap makes a user namespace, mounts in it, and needs an uncovered /proc.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            procMount: Unmasked
          volumeMounts:
            - {name: workspaces, mountPath: /var/lib/boardmate}
            - {name: fleet, mountPath: /etc/boardmate, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: fleet, configMap: {name: runner-fleet}}
        - {name: workspaces, emptyDir: {}} # a new pod is a new host, and goes on from what was pushed
        - {name: tmp, emptyDir: {}}
---
# The gateway uses the pod's network. It may reach DNS, the internet, Temporal and the coordinator's link.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: boardmate-runner
  namespace: boardmate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: boardmate-runner}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: metrics}]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: boardmate}
      ports: [{port: 9465}]
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: temporal}
      ports: [{port: 7233}]
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
---
# Added to the coordinator's own policy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: boardmate-pool
  namespace: boardmate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: boardmate}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: boardmate-runner}
      ports: [{port: 9465}]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: temporal}
      ports: [{port: 7233}]
