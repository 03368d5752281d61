# Put the five required variables in docker/.env, then: docker compose -f docker/compose.yaml up --build
name: segtrial

x-segtrial: &segtrial
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
  init: true
  restart: unless-stopped

x-private: &private
  DO_NOT_TRACK: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"

x-patience: &patience
  interval: 10s
  timeout: 10s
  retries: 5
  start_period: 3m

services:
  postgres:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: segtrial
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose one of letters and digits, as it goes into URLs}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      <<: *patience
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, segtrial]

  prefect:
    <<: *segtrial
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      <<: *private
      PREFECT_HOME: /prefect
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /prefect/ui
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://localhost:4200,http://127.0.0.1:4200
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?choose one}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://segtrial:${POSTGRES_PASSWORD:?}@postgres:5432/prefect
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["prefect:/prefect"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]

  mlflow:
    <<: *segtrial
    command: [mlflow, server, --host, 0.0.0.0, --port, "5000", --workers, "1", --app-name, basic-auth]
    # MLflow keeps its users in basic_auth.db in the working folder.
    working_dir: /mlflow
    environment:
      <<: *private
      MLFLOW_BACKEND_STORE_URI: postgresql+pg8000://segtrial:${POSTGRES_PASSWORD:?}@postgres:5432/mlflow
      MLFLOW_ARTIFACTS_DESTINATION: /mlflow/artifacts
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?choose one of 12 characters or more}
      MLFLOW_AUTH_CONFIG_PATH: /etc/segtrial/mlflow-auth.ini
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?choose a long random text}
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: http://localhost:5000,http://127.0.0.1:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/mlflow", "./mlflow-auth.ini:/etc/segtrial/mlflow-auth.ini:ro"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:5000/health').raise_for_status()"]

  runner:
    <<: *segtrial
    command: [segtrial, up, --config, /etc/segtrial/models.yaml]
    stop_grace_period: 30s
    environment:
      <<: *private
      SEGTRIAL_WORKSPACE: /workspace
      SEGTRIAL_PREDICTIONS: /out
      # The Prefect server is on this machine too.
      SEGTRIAL_PREFECT_PICTURES: "1"
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?}
      SEGTRIAL_PREFECT_UI_URL: http://127.0.0.1:4200
      SEGTRIAL_MLFLOW_UI_URL: http://127.0.0.1:5000
    volumes:
      - workspace:/workspace
      - ${SEGTRIAL_DATA:?name the folder that holds your data sets}:/data:ro
      - ./predictions:/out
      - ./models.yaml:/etc/segtrial/models.yaml:ro
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, test, -e, /workspace/locks/runner-ready]

volumes:
  postgres:
  prefect:
  mlflow:
  workspace:
