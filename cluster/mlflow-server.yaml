#cloud-config
# Given as user data, this makes an Ubuntu machine an MLflow server, with its store in /var/lib/mlflow.
# The server has no authentication, so start it behind the cluster's firewall. docs/clouds.md has the commands.
packages: [python3-venv]
write_files:
  - path: /etc/systemd/system/mlflow.service
    content: |
      [Service]
      DynamicUser=yes
      StateDirectory=mlflow
      WorkingDirectory=/var/lib/mlflow
      Environment=MLFLOW_DISABLE_TELEMETRY=true HOME=/var/lib/mlflow PATH=/opt/mlflow/bin:/usr/bin
      ExecStart=/opt/mlflow/bin/mlflow server --host=0.0.0.0 --port=5000 --workers=1 \
        --backend-store-uri=sqlite:////var/lib/mlflow/mlflow.db --artifacts-destination=/var/lib/mlflow/artifacts
      Restart=always
      [Install]
      WantedBy=multi-user.target
runcmd:
  - python3 -m venv /opt/mlflow
  - /opt/mlflow/bin/pip install --quiet mlflow==3.18.2
  - systemctl enable --now mlflow
