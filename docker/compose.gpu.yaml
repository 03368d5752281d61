# docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build
services:
  runner:
    build:
      target: gpu
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
