apiVersion: v1
kind: Namespace
metadata:
  name: boardmate
  labels:
    # The baseline level forbids the unconfined profiles that bubblewrap needs.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: boardmate
spec:
  replicas: 1 # a second would only wait as a standby
  serviceName: boardmate
  selector:
    matchLabels: {app.kubernetes.io/name: boardmate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: boardmate}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostUsers: false # a user namespace for the pod, which an unmasked /proc requires
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: boardmate
          image: boardmate
          envFrom:
            - secretRef: {name: boardmate}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources: # agents and their builds run in this container too
            requests: {cpu: "1", memory: 2Gi}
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
            - {name: state, mountPath: /var/lib/boardmate}
            - {name: fleet, mountPath: /etc/boardmate, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: fleet, configMap: {name: fleet}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: boardmate
spec:
  clusterIP: None
  publishNotReadyAddresses: true # metrics matter most when it is not ready
  selector: {app.kubernetes.io/name: boardmate}
  ports:
    - {name: http, port: 9464, targetPort: http}
---
# The gateway uses the pod's network. It may reach DNS and the internet, and no private or link-local address.
# Add a rule for a tracker, git server or model that is inside your network.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: boardmate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: boardmate}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: http}]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
