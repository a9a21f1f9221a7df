# One engine on a running Ray cluster: serve deploy cluster_configs/serve_one_device.yaml
# It takes a GPU if the cluster has one.
http_options:
  host: 127.0.0.1  # Serve's own default here is every interface; set api_key before you open it up
  port: 8000
applications:
  - name: outrider
    import_path: outrider.serve_app:build_app
    args:  # the keys of an `outrider serve` config file
      version: 1
      model: HuggingFaceTB/SmolLM2-360M-Instruct
