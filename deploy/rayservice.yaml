# `kubectl apply -f deploy/rayservice.yaml`, on a cluster with the KubeRay operator.
# NOT RUN: this file is checked against KubeRay's schema alone. It needs:
# - an image named latentserve, with `pip install ".[cuda]" -c constraints.txt` done in it, and the CUDA toolkit;
# - `kubectl create secret generic latentserve --from-literal=api-key=KEY`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: latentserve
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: latentserve
        import_path: latentserve.cluster.app:build
        args:
          model: deepseek-ai/DeepSeek-R1
          # Said outright, because the app may be built before the workers have joined.
          device: cuda
          tensor-parallel: 16
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: latentserve
              env: &env
                - name: LATENTSERVE_API_KEY
                  valueFrom: {secretKeyRef: {name: latentserve, key: api-key}}
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: latentserve.cluster.proxy.middleware
              ports:
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: latentserve
                env: *env
                resources:
                  limits: {nvidia.com/gpu: "8", cpu: "64", memory: 512Gi}
