# docker compose -f docker/compose.yaml up cpu    (or: up cuda)
name: tideloop

x-server: &server
  command: ["--hf_model_id_path", "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
  # The server has no authentication, so only this machine may connect.
  ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]
  # Triton passes every request through shared memory, and Docker's default is 64 MB.
  shm_size: 1gb
  init: true
  environment: [HF_TOKEN]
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

volumes:
  cache:
