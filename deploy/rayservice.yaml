# `kubectl apply -f deploy/rayservice.yaml`, on a cluster with the KubeRay operator and a node with 8 H200s.
# NOT RUN: this file is checked against KubeRay's schema alone. Edit the places marked EDIT. It also needs
# `kubectl create secret generic latentserve --from-literal=api-key=KEY`.
# To change the pod, apply this file again and `kubectl delete raycluster -l ray.io/originated-from-cr-name=latentserve`.
# `kubectl delete -f` would also delete the volume, which holds the store.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: latentserve-cache
spec:
  # EDIT: a class that reads 1,000 MiB/s or more. R1 is about 640 GiB, and each start reads it all.
  storageClassName: fast
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1000Gi}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: latentserve
spec:
  # By default KubeRay upgrades by starting a second cluster, which would wait for 8 more GPUs and this volume.
  upgradeStrategy: {type: None}
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: latentserve
        import_path: latentserve.cluster.app:build
        args:
          model: deepseek-ai/DeepSeek-R1
          device: cuda
          tensor-parallel: 8
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    # R1 fits one pod. docs/deployment.md says what a group across nodes needs.
    headGroupSpec:
      rayStartParams:
        disable-usage-stats: "true"
        object-store-memory: "536870912"  # Ray would take 30% of the memory, and only messages pass through it.
      template:
        spec:
          terminationGracePeriodSeconds: 60  # Above the time that Ray drains a node for, which is set below.
          securityContext:
            fsGroup: 10001  # The image's user, who must be able to write to the volume.
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: head
              # EDIT: where you pushed the image that the Dockerfile builds.
              image: latentserve
              env:
                - name: LATENTSERVE_API_KEY
                  valueFrom: {secretKeyRef: {name: latentserve, key: api-key}}
                - name: XDG_DATA_HOME  # The store is under it, and so on the volume.
                  value: /home/latentserve/.cache/data
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: latentserve.cluster.proxy.middleware
                - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S  # A dead proxy is replaced after three checks.
                  value: "0.5"
                - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S  # When the pod is deleted, streams get 6 s less than this.
                  value: "40"
              ports:
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                limits: {nvidia.com/gpu: "8", cpu: "64", memory: 1024Gi}
              volumeMounts:
                - {name: cache, mountPath: /home/latentserve/.cache}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: cache
              persistentVolumeClaim: {claimName: latentserve-cache}
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 16Gi}
