# docker compose -f docker/compose.yaml up cpu    (or: up cuda)
# docker compose -f docker/compose.yaml up cpu grafana    (with the dashboard, on port 3000)
name: tideloop

x-server: &server
  command: ["--hf_model_id_path", "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
  # Without TIDELOOP_API_KEY the server is open, so only this machine may connect.
  ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001", "127.0.0.1:8002:8002", "127.0.0.1:8080:8080"]
  # Triton passes every request through shared memory, and Docker's default is 64 MB.
  shm_size: 1gb
  init: true
  environment: [HF_TOKEN, TIDELOOP_API_KEY]
  # Above --drain_timeout and the time to stop. Docker's default is 10 s.
  stop_grace_period: 35s
  networks: {default: {aliases: [server]}}
  volumes: ["cache:/home/tideloop/.cache"]
  restart: on-failure

services:
  cpu:
    <<: *server
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
  cuda:
    <<: *server
    profiles: [cuda]
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]
  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/tideloop.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/tideloop.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/tideloop.yaml:ro
      - ./grafana/dashboard.json:/var/lib/grafana/dashboards/tideloop.json:ro

volumes:
  cache:
