# A large mixture of experts on two nodes of 8 GPUs: four TP groups, with the experts spread over all 16 ranks.
#   serve deploy cluster_configs/serve_expert_parallel.yaml
http_options:
  host: 127.0.0.1  # before you change it to 0.0.0.0, set OUTRIDER_API_KEY where Ray starts
  port: 8000
applications:
  - name: outrider
    import_path: outrider.serve_app:build_app
    args:  # the flags of `outrider serve`, but for its keys
      version: 1
      model: Qwen/Qwen3-235B-A22B
      device: cuda
      reasoning_parser: qwen3
      tool_call_parser: hermes
      tensor_parallel_size: 4
      data_parallel_size: 4
      enable_expert_parallel: true
      placement_timeout: 1800  # large nodes can be slow to come
