# `ray up cluster.yaml`, from this folder, ends with the model being served. Edit the three places marked EDIT.
# The machines need rsync, and what docs/install.md lists. docs/deployment.md has the rest.
cluster_name: latentserve
auth_mode: token

provider:
  type: local
  # EDIT: the addresses. The machines must reach each other on them.
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

auth:
  # EDIT: the login. The head is given this key, to reach the workers.
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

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
  - . ~/latentserve/deploy/node.sh && serve_on_cluster deepseek-ai/DeepSeek-V2-Lite-Chat

worker_start_ray_commands:
  - >-
    . ~/latentserve/deploy/node.sh && ray stop --force;
    make_ray_private && ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
