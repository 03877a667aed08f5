# For Ray's cluster launcher: a CPU head on AWS, and GPU nodes that start when a job asks for them.
# Set the image and the region, then see docs/ray.md.
cluster_name: distquant
max_workers: 2
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/distquant:0.3.0 # Build it from launch/Dockerfile.
  container_name: distquant
  # Run folders and downloads outlive the container. Each node has its own /data.
  run_options:
    - --volume /data:/data
    - --env HF_HOME=/data/huggingface
  worker_run_options:
    - --env NVIDIA_VISIBLE_DEVICES=all
    - --env NVIDIA_DRIVER_CAPABILITIES=compute,utility

# For a gated model, give every node your hub token:
# file_mounts:
#   /data/huggingface/token: ~/.cache/huggingface/token

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # The head runs the command, and no worker.
    node_config:
      InstanceType: m5.2xlarge
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000}}
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}

# The image has everything. Left out, these would be Ray's defaults, which install packages.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
