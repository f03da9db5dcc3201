# Three storage nodes on Kubernetes, run by the KubeRay operator. docs/operations/containers.md
# explains it. Set the image, and the size and class of the volumes.

apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: jetray
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token # KubeRay generates it, in a Secret with the cluster's name

  # The head carries no messages.
  headGroupSpec:
    rayStartParams:
      node-ip-address: $(POD_IP)
      num-cpus: "0"
      object-store-memory: "100000000" # no message goes through it
      include-dashboard: "false"
    template:
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        shareProcessNamespace: true # `jetray deploy` finds the raylet among the processes
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch # or each start would open private files to the group
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: &image jetray:0.1.0
            # KubeRay adds `ray start`. Without this file, Ray asks a cloud's metadata service.
            args: ["echo {} > ~/ray_bootstrap_config.yaml"]
            env:
              - &pod-ip {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - &no-usage-stats {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              # Or in a few months Ray's logs would fill /tmp, and every pod would be evicted.
              - &log-size {name: RAY_ROTATION_MAX_BYTES, value: "20000000"}
              - &log-count {name: RAY_ROTATION_BACKUP_COUNT, value: "2"}
              # A new head takes over the running actors from this state.
              - {name: RAY_gcs_storage, value: rocksdb}
              - {name: RAY_gcs_storage_path, value: /var/lib/jetray/ray-state}
            resources:
              requests: {cpu: 250m, memory: 1Gi}
              limits: {memory: 2Gi}
            securityContext: &container-security
              readOnlyRootFilesystem: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts: &mounts
              - {name: data, mountPath: /var/lib/jetray}
              - {name: tmp, mountPath: /tmp}

          # Puts jetray on the storage pods, and applies the settings, at each start of this pod.
          - name: deploy
            image: *image
            command: [bash, -c]
            args:
              - |
                rm -f /tmp/deployed
                jetray deploy --ray=$(POD_IP):6379 --label=jetray=storage --nodes=3 \
                  --config=/etc/jetray/jetray.yaml && touch /tmp/deployed && exec sleep infinity
            env:
              - *pod-ip
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: jetray, key: auth_token}}}
            envFrom:
              - secretRef: {name: jetray-secrets, optional: true} # for each ${NAME} in the settings
            readinessProbe:
              exec: {command: [test, -f, /tmp/deployed]}
              periodSeconds: 5
            resources:
              requests: {cpu: 50m, memory: 128Mi}
              limits: {memory: 512Mi}
            securityContext: *container-security
            volumeMounts:
              - {name: settings, mountPath: /etc/jetray, readOnly: true}
              - {name: tmp, mountPath: /tmp} # has the raylet's socket
        volumes:
          - {name: data, persistentVolumeClaim: {claimName: jetray-head}}
          - {name: settings, configMap: {name: jetray-settings}}
          - &tmp {name: tmp, emptyDir: {sizeLimit: 2Gi}}

  # All the pods of a group would share one claim, so each node is a group of one pod.
  workerGroupSpecs:
    - &storage-group
      groupName: storage-1
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      labels: {jetray: storage} # for both Ray and Kubernetes
      rayStartParams:
        node-ip-address: $(POD_IP)
        object-store-memory: "100000000"
      template:
        spec: &storage-pod
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *pod-security
          terminationGracePeriodSeconds: 90
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {jetray: storage}
          containers:
            - name: ray
              image: *image
              env:
                - *pod-ip
                - *no-usage-stats
                - *log-size
                - *log-count
                - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
                # Clients are told of the Service, since the pods' addresses do not last.
                - {name: JETRAY_ADVERTISE, value: jetray.$(POD_NAMESPACE).svc}
                # The node keeps serving while there is no head.
                - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "315360000"}
                - {name: RAY_memory_monitor_refresh_ms, value: "0"} # Ray must not kill replicas
                - {name: RAY_worker_niceness, value: "0"}
              ports:
                - {name: nats, containerPort: 4222}
                - {name: monitor, containerPort: 8222}
              readinessProbe:
                httpGet: {path: /healthz, port: monitor}
                periodSeconds: 2
                timeoutSeconds: 2
              # This asks Ray. /healthz would restart a pod that only waits to be given its node.
              livenessProbe:
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 30
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              lifecycle:
                preStop:
                  exec: {command: [jetray, node, stop, --force, --wait=30s]}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {memory: 4Gi}
              securityContext: *container-security
              volumeMounts: *mounts
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: jetray-storage-1}}
            - *tmp
    - <<: *storage-group
      groupName: storage-2
      template:
        spec:
          <<: *storage-pod
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: jetray-storage-2}}
            - *tmp
    - <<: *storage-group
      groupName: storage-3
      template:
        spec:
          <<: *storage-pod
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: jetray-storage-3}}
            - *tmp
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: jetray-settings
data:
  jetray.yaml: |
    # docs/reference/configuration.md lists every key.
---
apiVersion: v1
kind: Service
metadata:
  name: jetray
spec:
  selector: {ray.io/cluster: jetray, jetray: storage}
  ports:
    - {name: nats, port: 4222, targetPort: nats}
    - {name: monitor, port: 8222, targetPort: monitor}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jetray
spec:
  # One less than the storage pods. maxUnavailable does not work for the pods of a RayCluster.
  minAvailable: 2
  selector:
    matchLabels: {ray.io/cluster: jetray, jetray: storage}
---
# Ray runs any code for whoever has its token, so other pods reach only jetray's two ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: jetray
spec:
  podSelector:
    matchLabels: {ray.io/cluster: jetray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: jetray}
    - ports: [{port: 4222}, {port: 8222}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jetray-head
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jetray-storage-1
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jetray-storage-2
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jetray-storage-3
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
