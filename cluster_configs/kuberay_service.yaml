# An autoscaling service for KubeRay 1.6 or newer. Fill in what starts with YOUR_.
#   kubectl create secret generic outrider --from-literal=api-key=...  # admin-key and hf-token are optional
#   kubectl apply -f cluster_configs/kuberay_service.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: outrider
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: outrider
        import_path: outrider.serve_app:build_app
        args:  # the flags of `outrider serve`, but for its keys, which come from the secret
          version: 1
          model: Qwen/Qwen3-8B
          device: cuda
          reasoning_parser: qwen3
          tool_call_parser: hermes
          min_replicas: 1
          max_replicas: 4
  rayClusterConfig:
    rayVersion: "2.61.0"  # that of the image
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2  # Ray takes it anyway, but only this has KubeRay replace a failed pod, as v2 expects
      idleTimeoutSeconds: 300
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # keeps ranks off it
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
          containers:
            - name: head
              image: &image YOUR_REGISTRY/outrider:cuda  # docker/Dockerfile, built and pushed
              env:
                - name: NVIDIA_VISIBLE_DEVICES  # or on a GPU node it would claim the devices of other pods
                  value: void
                - &api-key
                  name: OUTRIDER_API_KEY
                  valueFrom:
                    secretKeyRef: {name: outrider, key: api-key}
                - &admin-key
                  name: OUTRIDER_ADMIN_KEY
                  valueFrom:
                    secretKeyRef: {name: outrider, key: admin-key, optional: true}
                - &hf-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: outrider, key: hf-token, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 16Gi}
                requests: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: [*api-key, *admin-key, *hf-token]
                resources:
                  limits: {cpu: "6", memory: 40Gi, nvidia.com/gpu: 1}
                  requests: {cpu: "6", memory: 40Gi, nvidia.com/gpu: 1}
