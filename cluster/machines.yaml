# Your own machines, over SSH. Each needs Python 3.11 or later with venv. docs/clusters.md has the steps.
# Starting it ends any other Ray that the SSH user runs on them.
cluster_name: distlm

provider:
  type: local
  head_ip: YOUR_HEAD
  worker_ips: [YOUR_WORKER_1, YOUR_WORKER_2]
auth:
  ssh_user: YOUR_USER

file_mounts:
  ~/distlm-dist: ./dist
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - python3 -m venv ~/distlm && ~/distlm/bin/pip install --quiet ~/distlm-dist/*.whl
  - grep -q distlm/bin ~/.bashrc || echo 'export PATH=~/distlm/bin:$PATH RAY_AUTH_MODE=token' >>~/.bashrc

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
