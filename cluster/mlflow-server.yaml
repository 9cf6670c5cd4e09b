#cloud-config
# Given as user data, this makes an Ubuntu machine an MLflow server, with its store in /var/lib/mlflow.
# It starts once you have copied the file from mlflow-secrets.sh to /etc/mlflow.env. docs/clusters.md has the commands.
# Keep secrets out of this file, because every process on the machine can read its user data.
packages: [python3-venv]
write_files:
  - path: /etc/systemd/system/mlflow.service
    content: |
      [Service]
      DynamicUser=yes
      StateDirectory=mlflow
      WorkingDirectory=/var/lib/mlflow
      Environment=MLFLOW_DISABLE_TELEMETRY=true HOME=/var/lib/mlflow PATH=/opt/mlflow/bin:/usr/bin
      Environment=MLFLOW_AUTH_CONFIG_PATH=/etc/mlflow-auth.ini
      EnvironmentFile=/etc/mlflow.env
      ExecStart=/opt/mlflow/bin/mlflow server --app-name=basic-auth --host=0.0.0.0 --port=5000 --workers=1 \
        --backend-store-uri=sqlite:////var/lib/mlflow/mlflow.db --artifacts-destination=/var/lib/mlflow/artifacts
      Restart=always
      RestartSec=5
      [Install]
      WantedBy=multi-user.target
  - path: /etc/mlflow-auth.ini
    content: |
      [mlflow]
      admin_username = admin
      default_permission = READ
      database_uri = sqlite:////var/lib/mlflow/basic_auth.db
      # Hashing the password at every request would leave a run's last metrics behind.
      auth_cache_ttl_seconds = 300
runcmd:
  - python3 -m venv /opt/mlflow
  - /opt/mlflow/bin/pip install --quiet 'mlflow[auth]==3.18.2'
  - systemctl enable --now mlflow
