#!/usr/bin/env bash
# Writes random secrets for an MLflow server and its clients to cluster/mlflow.env, which only you can read.
# mlflow-server.yaml and docker/compose.yaml start no server without that file, and node.env reads it.
set -euo pipefail
file=$(dirname "$0")/mlflow.env
if [[ -e $file ]]; then # A server keeps the password with which it first started.
    echo "$file exists, and is kept"
    exit
fi
secret() { python3 -c 'import secrets; print(secrets.token_hex(24))'; }
password=$(secret) key=$(secret)
umask 077
cat >"$file" <<SECRETS
MLFLOW_AUTH_ADMIN_PASSWORD=$password
MLFLOW_FLASK_SERVER_SECRET_KEY=$key
MLFLOW_TRACKING_USERNAME=admin
MLFLOW_TRACKING_PASSWORD=$password
SECRETS
echo "wrote $file"
