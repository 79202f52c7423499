# Slackwater on PostgreSQL and Redis, in front of your own vLLM. See docs/operations.md.
#
#   export SLACKWATER_BACKEND=http://host.docker.internal:8000
#   export SLACKWATER_OPERATOR_KEY=$(openssl rand -hex 24) POSTGRES_PASSWORD=$(openssl rand -hex 24)
#   docker compose up
name: slackwater

x-image: &image
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-part: &part
  <<: *image
  environment:
    SLACKWATER_BACKEND: ${SLACKWATER_BACKEND:?Set it to the URL of your vLLM server}
    SLACKWATER_BACKEND_API_KEY: ${SLACKWATER_BACKEND_API_KEY:-}
    SLACKWATER_PLUGIN_KEY: ${SLACKWATER_PLUGIN_KEY:-}
    SLACKWATER_OPERATOR_KEY: ${SLACKWATER_OPERATOR_KEY:?Set it to a long random secret}
    # For operators' commands, as in `docker compose exec api slackwater hold`.
    SLACKWATER_API_KEY: ${SLACKWATER_OPERATOR_KEY}
    SLACKWATER_DATABASE_URL: postgresql://slackwater@postgres:5432/slackwater
    PGPASSWORD: ${POSTGRES_PASSWORD:?Set it to a long random secret}
    SLACKWATER_REDIS_URL: redis://redis:6379/0
    SLACKWATER_STORAGE_URL: /files
    SLACKWATER_LOG_FORMAT: json
  extra_hosts: [host.docker.internal:host-gateway]
  volumes: [files:/files]
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 30s

services:
  migrate:
    <<: *part
    command: [migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *part
    command: [api, --host, 0.0.0.0, --port, "8080"]
    ports: [127.0.0.1:8080:8080]
    healthcheck:
      <<: *often
      test: [CMD, curl, -fsS, "http://127.0.0.1:8080/readyz"]

  worker:
    <<: *part
    command: [worker]
    healthcheck:
      <<: *often
      test: [CMD-SHELL, "find $$SLACKWATER_DATA_DIR/worker-alive -mmin -1 | grep -q ."]

  gateway:
    <<: *part
    command: [gateway, --host, 0.0.0.0, --gateway-port, "8081"]
    ports: [127.0.0.1:8081:8081]
    volumes: []
    # It gives open chats 25 s to finish.
    stop_grace_period: 30s
    healthcheck:
      <<: *often
      test: [CMD, curl, -fsS, "http://127.0.0.1:8081/healthz"]

  postgres:
    image: postgres:15
    user: postgres
    restart: unless-stopped
    command: [postgres, -c, max_connections=300]
    shm_size: 256m
    environment:
      POSTGRES_USER: slackwater
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      <<: *often
      # Over TCP, which stays shut while the image sets a new database up.
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, slackwater]

  # It holds only wake-ups and live signals, so it saves nothing.
  redis:
    image: redis:7
    user: redis
    restart: unless-stopped
    command: [redis-server, --save, "", --appendonly, "no"]
    healthcheck:
      <<: *often
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  # SLACKWATER_BACKEND=http://vllm:8000 docker compose --profile vllm up
  vllm:
    profiles: [vllm]
    build:
      context: .
      dockerfile: Dockerfile.vllm
      args:
        VLLM_TAG: ${VLLM_TAG:-v0.32.0}
    restart: unless-stopped
    entrypoint: [vllm, serve]
    command:
      - ${VLLM_MODEL:-Qwen/Qwen3-0.6B}
      - --scheduler-cls=slackwater_vllm.Scheduler
      # Pacing from outside needs this, should the plugin ever stop.
      - --scheduling-policy=priority
    environment:
      VLLM_API_KEY: ${SLACKWATER_BACKEND_API_KEY:-}
      SLACKWATER_PLUGIN_KEY: ${SLACKWATER_PLUGIN_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ipc: host
    volumes: [models:/root/.cache/huggingface]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    healthcheck:
      <<: *often
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 20m

  # SLACKWATER_BACKEND=http://sim-engine:8000 docker compose --profile sim up
  sim-engine:
    <<: *image
    profiles: [sim]
    command: [sim-engine, --plugin, --host, 0.0.0.0, --port, "8000"]
    healthcheck:
      <<: *often
      test: [CMD, curl, -fsS, "http://127.0.0.1:8000/health"]

volumes:
  database:
  files:
  models:
