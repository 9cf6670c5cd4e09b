# Your own machines, over SSH. Replace each YOUR_ here and in node.env. docs/clusters.md has the steps.
# On every machine, python3 must have venv and be the same patch release of Python 3.11 or later, or Ray refuses it.
# Starting the cluster ends any other Ray that the SSH user runs on them, and adds firewall rules through sudo.
cluster_name: distlm

provider:
  type: local
  head_ip: YOUR_HEAD
  worker_ips: [YOUR_WORKER_1, YOUR_WORKER_2]
auth:
  ssh_user: YOUR_USER
  # The head gets a copy, with which it starts the workers. Make a key for this alone, with no passphrase.
  ssh_private_key: ~/.ssh/YOUR_KEY

file_mounts:
  ~/distlm-cluster: ./cluster
  ~/distlm-dist: ./dist
  ~/distlm-pins.txt: ./requirements.txt
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - bash ~/distlm-cluster/install-node.sh

head_start_ray_commands:
  - &firewall bash ~/distlm-cluster/firewall.sh YOUR_HEAD YOUR_WORKER_1 YOUR_WORKER_2
  - ray stop
  - ulimit -Sn 65536 || ulimit -Sn hard; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - *firewall
  - ray stop
  - ulimit -Sn 65536 || ulimit -Sn hard; ray start --address=$RAY_HEAD_IP:6379
