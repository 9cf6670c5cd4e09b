# Spot workers on AWS, from none up to 16, under an on-demand head. docs/clusters.md has the steps.
# First make the instance profile distlm-node, with access to your bucket; and distlm-head, with that,
# AmazonEC2FullAccess, ssm:GetParameters (to look the image up) and iam:PassRole on distlm-node's role.
cluster_name: distlm
max_workers: 16
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one zone: workers exchange messages at every step
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head runs the driver, and no worker
    node_config:
      InstanceType: m7a.xlarge
      ImageId: &ubuntu resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 60}}]
      IamInstanceProfile: {Name: distlm-head}
  spot:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16}
    node_config:
      InstanceType: c7a.4xlarge
      ImageId: *ubuntu
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: distlm-node}

file_mounts:
  ~/distlm-dist: ./dist
  ~/distlm-pins.txt: ./requirements.txt
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq python3-venv
  # Pinned, so that a node that starts next week matches the head.
  - python3 -m venv ~/distlm && ~/distlm/bin/pip install --quiet --constraint ~/distlm-pins.txt ~/distlm-dist/*.whl
  - ~/distlm/bin/pip install --quiet --force-reinstall --no-deps ~/distlm-dist/*.whl
  - grep -q distlm/bin ~/.bashrc || echo 'export PATH=~/distlm/bin:$PATH RAY_AUTH_MODE=token' >>~/.bashrc
head_setup_commands:
  - ~/distlm/bin/pip install --quiet boto3

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
