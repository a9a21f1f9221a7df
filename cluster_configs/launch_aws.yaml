# A head with no GPU, and GPU nodes that come and go with the replicas. Fill in what starts with YOUR_.
#   ray up cluster_configs/launch_aws.yaml
cluster_name: outrider
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu  # it owns Ray's token, so if its uid is not the image's 1000, add --user 0 to run_options
docker:
  image: YOUR_REGISTRY/outrider:cuda  # docker/Dockerfile, built and pushed
  container_name: outrider
  # Keys go here, and never in a Serve config: --env OUTRIDER_API_KEY=..., and if you need them
  # --env OUTRIDER_ADMIN_KEY=... and --env HF_TOKEN=...
  run_options:
    - --ulimit nofile=65536:65536
    - --no-healthcheck  # the check in the image is for a container that runs `outrider serve`
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps ranks off it
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image YOUR_AMI  # with Docker, the NVIDIA driver and the NVIDIA Container Toolkit
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  one_gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge  # an L40S
      ImageId: *image
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  eight_gpus:
    min_workers: 0
    max_workers: 0  # raise it for a layout of 8 GPUs, and set that of one_gpu to 0
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge  # 8 H100s
      ImageId: *image
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000, VolumeType: gp3}}
setup_commands: []
head_setup_commands:
  - pip install --user boto3
worker_setup_commands: []
# The dashboard stays on loopback: `ray dashboard` tunnels to it.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
