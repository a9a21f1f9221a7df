# Long prompts on GPUs of their own, so that they do not hold up the streams. Each kind scales by itself.
#   serve deploy cluster_configs/serve_prefill_decode.yaml
http_options:
  host: 127.0.0.1  # before you change it to 0.0.0.0, set OUTRIDER_API_KEY where Ray starts
  port: 8000
applications:
  - name: outrider
    import_path: outrider.serve_app:build_app
    args:  # the flags of `outrider serve`, but for its keys
      version: 1
      model: Qwen/Qwen3-8B
      device: cuda
      reasoning_parser: qwen3
      min_replicas: 2
      max_replicas: 6
      prefill_replicas: 1
      max_prefill_replicas: 2
      pd_min_prompt_tokens: 512
