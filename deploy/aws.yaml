# `ray up deploy/aws.yaml`, from the checkout's root, with boto3 installed and AWS credentials set.
# NOT RUN: this file is checked against Ray's schema alone. Edit the places marked EDIT.
cluster_name: latentserve
auth_mode: token
max_workers: 1

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      # EDIT: the machine, and an Ubuntu 24.04 image of this region with NVIDIA's driver and the CUDA toolkit.
      InstanceType: p5.48xlarge
      ImageId: ami-00000000000000000
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000, VolumeType: gp3}}
  worker:
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config: *machine

# Ray's defaults for AWS would install a Ray of their own.
head_setup_commands: []
worker_setup_commands: []

file_mounts:
  ~/latentserve/cluster: cluster
  ~/latentserve/workers: workers
  ~/latentserve/kernels: kernels
  ~/latentserve/deploy/node.sh: deploy/node.sh
  ~/latentserve/pyproject.toml: pyproject.toml
  ~/latentserve/constraints.txt: constraints.txt
  ~/latentserve/README.md: README.md
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - . ~/latentserve/deploy/node.sh && install_checkout

head_start_ray_commands:
  - >-
    . ~/latentserve/deploy/node.sh && head_is_current || { retire; ray stop --force;
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml && mark_head_current; }
  # EDIT: the model, and any flags of `latentserve serve`.
  - . ~/latentserve/deploy/node.sh && serve_on_cluster deepseek-ai/DeepSeek-R1

worker_start_ray_commands:
  - . ~/latentserve/deploy/node.sh && ray stop --force; ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
