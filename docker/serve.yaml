# What compose.yaml deploys. After an edit: docker compose -f docker/compose.yaml run --rm deploy
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0  # inside the container; compose.yaml says where it is published
  port: 8000
applications:
  - name: outrider
    import_path: outrider.serve_app:build_app
    args:  # the flags of `outrider serve`, but for its keys, which compose.yaml passes in the environment
      version: 1
      model: HuggingFaceTB/SmolLM2-360M-Instruct
