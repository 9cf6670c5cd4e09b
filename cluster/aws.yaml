# Spot workers on AWS, from none up to 16, under an on-demand head. docs/clusters.md has the steps.
# First deploy aws-stack.yaml, replace YOUR_SECURITY_GROUP here with its output, and fill in node.env.
# Workers take minutes to start, so give jobs ray.wait_seconds=900.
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
      # Every node type needs this. For one that lacks it, Ray makes a group that opens SSH to every address.
      SecurityGroupIds: &group [YOUR_SECURITY_GROUP]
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
      SecurityGroupIds: *group
  gpu:  # for device=cuda
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      # This is the same Ubuntu, and so the same Python, with NVIDIA's driver.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: distlm-node}
      SecurityGroupIds: *group

file_mounts:
  ~/distlm-cluster: ./cluster
  ~/distlm-dist: ./dist
  ~/distlm-pins.txt: ./requirements.txt
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq -o DPkg::Lock::Timeout=300 python3-venv
  - bash ~/distlm-cluster/install-node.sh
head_setup_commands:
  - ~/distlm/bin/pip install --quiet --constraint ~/distlm-pins.txt boto3

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
