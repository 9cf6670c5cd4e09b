# Preemptible workers on GCP, from none up to 16. Replace YOUR_PROJECT. docs/clusters.md has the steps.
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
  preemptible:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16}
    node_config:
      machineType: t2d-standard-16
      disks: *disks
      scheduling: [{preemptible: true}]
      serviceAccounts:  # workers read and write the bucket too
        - email: ray-autoscaler-sa-v1@YOUR_PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/devstorage.read_write]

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
  - ~/distlm/bin/pip install --quiet google-api-python-client cryptography

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
