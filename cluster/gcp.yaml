# Spot workers on GCP, from none up to 16, under an on-demand head. docs/clusters.md has the steps.
# First run gcp-setup.sh, fill in node.env, and replace YOUR_PROJECT here.
# Workers take minutes to start, so give jobs ray.wait_seconds=900.
cluster_name: distlm
max_workers: 16
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-central1
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head runs the driver, and no worker
    node_config:
      machineType: n2d-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 60
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
      networkInterfaces: &network
        - subnetwork: regions/us-central1/subnetworks/distlm
          accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
      tags: &firewall {items: [distlm]}  # The network admits machines with this tag, and SSH.
      serviceAccounts:
        - email: distlm-head@YOUR_PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
  spot:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16}
    node_config:
      machineType: t2d-standard-16
      disks: *disks
      networkInterfaces: *network
      tags: *firewall
      scheduling: &spot {provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE}
      serviceAccounts: &bucket_only
        - email: distlm-node@YOUR_PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/devstorage.read_write]
  gpu:  # for device=cuda
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            # This is the same Ubuntu, and so the same Python, with NVIDIA's driver.
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580
      networkInterfaces: *network
      tags: *firewall
      scheduling: *spot
      serviceAccounts: *bucket_only

file_mounts:
  ~/distlm-cluster: ./cluster
  ~/distlm-dist: ./dist
  ~/distlm-pins.txt: ./requirements.txt
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq -o DPkg::Lock::Timeout=300 python3-venv
  - bash ~/distlm-cluster/install-node.sh
head_setup_commands:
  - ~/distlm/bin/pip install --quiet --constraint ~/distlm-pins.txt google-api-python-client cryptography

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
