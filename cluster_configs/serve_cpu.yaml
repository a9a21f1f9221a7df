# One replica on a node's CPU cores.
#   serve deploy cluster_configs/serve_cpu.yaml
http_options:
  host: 127.0.0.1  # before you change it to 0.0.0.0, set OUTRIDER_API_KEY where Ray starts
  port: 8000
applications:
  - name: outrider
    import_path: outrider.serve_app:build_app
    args:  # the flags of `outrider serve`, but for its keys
      version: 1
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      device: cpu
