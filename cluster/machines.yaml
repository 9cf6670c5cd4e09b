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
  ~/distlm-pins.txt: ./requirements.txt
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  # Pinned, so that a node that starts next week matches the head.
  - python3 -m venv ~/distlm && ~/distlm/bin/pip install --quiet --constraint ~/distlm-pins.txt ~/distlm-dist/*.whl
  - ~/distlm/bin/pip install --quiet --force-reinstall --no-deps ~/distlm-dist/*.whl
  - grep -q distlm/bin ~/.bashrc || echo 'export PATH=~/distlm/bin:$PATH RAY_AUTH_MODE=token' >>~/.bashrc

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
