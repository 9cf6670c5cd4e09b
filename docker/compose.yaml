# A head, two workers and MLflow on one machine. Only loopback reaches the dashboard and MLflow.
#   cluster/mlflow-secrets.sh
#   export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose --file docker/compose.yaml up --build --detach
#   distlm submit --address http://127.0.0.1:8265 -- demo --out /shared/demo
name: distlm

x-node: &node
  image: distlm
  init: true
  shm_size: 1gb
  ulimits: {nofile: 65536}
  volumes: [shared:/shared]
  env_file: &secrets ../cluster/mlflow.env
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set RAY_AUTH_TOKEN to a random secret}
    MLFLOW_TRACKING_URI: http://mlflow:5000

services:
  head:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        TORCH_INDEX: ${TORCH_INDEX:-}
    command: >-
      ray start --head --block --port=6379 --num-cpus=0 --dashboard-host=0.0.0.0
      --object-store-memory=100000000 --disable-usage-stats
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 10s
      retries: 12

  worker:
    <<: *node
    pull_policy: never
    command: ray start --block --address=head:6379 --num-cpus=${WORKER_CPUS:-2} --object-store-memory=100000000
    depends_on:
      head: {condition: service_healthy}
    deploy:
      replicas: ${WORKERS:-2}

  mlflow:
    image: distlm
    pull_policy: never
    init: true
    env_file: *secrets
    environment: {MLFLOW_AUTH_CONFIG_PATH: /mlflow-auth.ini}
    configs: [mlflow-auth.ini]
    command: >-
      mlflow server --app-name=basic-auth --host=0.0.0.0 --port=5000 --workers=1
      --backend-store-uri=sqlite:////mlflow/mlflow.db --artifacts-destination=/mlflow/artifacts
      --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
    ports: ["127.0.0.1:5000:5000"]
    volumes: [mlflow:/mlflow]
    depends_on: [head]

configs:
  mlflow-auth.ini:
    content: |
      [mlflow]
      admin_username = admin
      default_permission = READ
      database_uri = sqlite:////mlflow/basic_auth.db
      # Hashing the password at every request would leave a run's last metrics behind.
      auth_cache_ttl_seconds = 300

volumes:
  shared:
  mlflow:
