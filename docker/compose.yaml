# A Ray head and a worker that serve docker/serve.yaml, with Prometheus and Grafana. Every port is on loopback.
#   export OUTRIDER_API_KEY=... RAY_AUTH_TOKEN=... GRAFANA_PASSWORD=...
#   docker compose -f docker/compose.yaml up --build
name: outrider

x-node: &node
  image: outrider:cpu
  pull_policy: never
  shm_size: 2gb
  environment:
    OUTRIDER_API_KEY: ${OUTRIDER_API_KEY:?set it to the key that clients must send}
    OUTRIDER_ADMIN_KEY:  # optional; with no value here, one that is not set stays unset, where "" would be refused
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a random text, such as that of openssl rand -hex 32}
    HF_TOKEN:
  volumes:
    - cache:/home/outrider/.cache

x-ray-is-up: &ray-is-up
  test: [CMD, ray, health-check, --address, "head:6379"]
  interval: 30s
  timeout: 20s
  start_period: 2m

services:
  head:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    pull_policy: build
    command: >-
      ray start --block --head --port 6379 --num-cpus 0 --num-gpus 0 --dashboard-host 0.0.0.0
      --object-store-memory 268435456
    healthcheck: *ray-is-up
    ports:
      - 127.0.0.1:8000:8000  # the API
      - 127.0.0.1:8265:8265  # Ray's dashboard and jobs

  worker:
    <<: *node
    command: ray start --block --address head:6379 --object-store-memory 268435456
    healthcheck: *ray-is-up
    restart: unless-stopped
    depends_on:
      head: {condition: service_healthy}

  deploy:
    <<: *node
    command: [sh, -c, "outrider check-config /etc/serve.yaml && serve deploy --address http://head:8265 /etc/serve.yaml"]
    healthcheck: {disable: true}
    volumes:
      - ./serve.yaml:/etc/serve.yaml:ro
    depends_on:
      worker: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [api_key]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/outrider.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000
    depends_on: [prometheus]

secrets:
  api_key:
    environment: OUTRIDER_API_KEY

volumes:
  cache:
  grafana:
  prometheus:
