# One GPU, and up to three more replicas under load.
#   serve deploy cluster_configs/serve_gpu.yaml
http_options:
  host: 127.0.0.1  # before you change it to 0.0.0.0, set OUTRIDER_API_KEY where Ray starts
  port: 8000
applications:
  - name: outrider
    import_path: outrider.serve_app:build_app
    args:  # the flags of `outrider serve`, but for its keys
      version: 1
      model: Qwen/Qwen3-8B
      device: cuda  # with auto, a cluster that has no GPU node yet would use its CPUs
      reasoning_parser: qwen3
      tool_call_parser: hermes
      min_replicas: 1
      max_replicas: 4
