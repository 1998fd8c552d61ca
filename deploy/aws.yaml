# `ray up deploy/aws.yaml`, from the checkout's root, with boto3 installed and AWS credentials set.
# NOT RUN: this file is checked against Ray's schema alone. Edit the places marked EDIT.
cluster_name: latentserve
auth_mode: token
max_workers: 0  # R1 fits the head. docs/deployment.md says what a group across nodes needs.

provider:
  type: aws
  region: us-west-2
  # `ray down` stops the machine and keeps its disk, which holds the store. AWS bills the disk until you terminate it.
  cache_stopped_nodes: true

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      # EDIT: the machine (this one has 8 H200s), and an Ubuntu 24.04 image of this region with NVIDIA's driver,
      # 580 or newer, and the CUDA 13 toolkit.
      InstanceType: p5en.48xlarge
      ImageId: ami-00000000000000000
      # R1 is about 640 GiB. At gp3's default of 125 MiB/s, writing or reading it takes an hour and a half.
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000, VolumeType: gp3, Throughput: 1000, Iops: 16000}}

initialization_commands:
  - sudo apt-get update -qq
  - sudo apt-get install -y -qq -o DPkg::Lock::Timeout=300 build-essential python3-dev python3-venv

# Ray's defaults for AWS would install a Ray of their own.
head_setup_commands: []
worker_setup_commands: []

file_mounts:
  ~/latentserve/cluster: cluster
  ~/latentserve/workers: workers
  ~/latentserve/kernels: kernels
  ~/latentserve/deploy/node.sh: deploy/node.sh
  ~/latentserve/deploy/install.py: deploy/install.py
  ~/latentserve/pyproject.toml: pyproject.toml
  ~/latentserve/constraints.txt: constraints.txt
  ~/latentserve/README.md: README.md
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - . ~/latentserve/deploy/node.sh && install_checkout

head_start_ray_commands:
  - >-
    . ~/latentserve/deploy/node.sh && head_is_current || { retire; ray stop --force;
    make_ray_private && ray start --head --port=6379 --dashboard-host=127.0.0.1 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml && mark_head_current; }
  # EDIT: the model, and any flags of `latentserve serve`.
  - . ~/latentserve/deploy/node.sh && serve_on_cluster deepseek-ai/DeepSeek-R1

worker_start_ray_commands:
  - >-
    . ~/latentserve/deploy/node.sh && ray stop --force;
    make_ray_private && ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
