# A web server and Redis, each in its own VM once `agentvm setup --default` has been run:
#   docker compose up --build --wait && curl localhost:8000
# Without that default, give each service `runtime: agentvm`. The build then runs under runc.
# Podman ignores that key, so there only the default gives a service its VM.
services:
  web:
    build: .
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      redis: {condition: service_healthy}
  redis:
    image: redis:7
    volumes: ["data:/data"]
    healthcheck:
      test: redis-cli ping
      interval: 2s
      start_period: 1m
volumes:
  data:
