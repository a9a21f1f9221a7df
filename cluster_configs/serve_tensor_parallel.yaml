# A large dense model, split over the 8 GPUs of one node.
#   serve deploy cluster_configs/serve_tensor_parallel.yaml
http_options:
  host: 127.0.0.1  # before you change it to 0.0.0.0, set OUTRIDER_API_KEY where Ray starts
  port: 8000
applications:
  - name: outrider
    import_path: outrider.serve_app:build_app
    args:  # the flags of `outrider serve`, but for its keys
      version: 1
      model: meta-llama/Llama-3.3-70B-Instruct  # gated: set HF_TOKEN on the nodes
      device: cuda
      tool_call_parser: llama3_json
      tensor_parallel_size: 8
