# Spot workers on AWS, from none up to 16, under an on-demand head. docs/clusters.md has the steps.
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
  spot:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16}
    node_config:
      InstanceType: c7a.4xlarge
      ImageId: *ubuntu
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      # Workers read and write S3 too. This is the head's role; better, give them one for your bucket alone.
      IamInstanceProfile: {Name: ray-autoscaler-v1}

file_mounts:
  ~/distlm-dist: ./dist
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq python3-venv
  - python3 -m venv ~/distlm && ~/distlm/bin/pip install --quiet ~/distlm-dist/*.whl
  - grep -q distlm/bin ~/.bashrc || echo 'export PATH=~/distlm/bin:$PATH RAY_AUTH_MODE=token' >>~/.bashrc
head_setup_commands:
  - ~/distlm/bin/pip install --quiet boto3

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
