# A head with no GPU, and GPU nodes that come and go with the replicas. Fill in what starts with YOUR_.
#   ray up cluster_configs/launch_gcp.yaml
cluster_name: outrider
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5
provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: YOUR_PROJECT
auth:
  ssh_user: ubuntu
docker:
  image: YOUR_REGISTRY/outrider:cuda  # docker/Dockerfile, built and pushed
  container_name: outrider
  # Keys go here, and never in a Serve config: --env OUTRIDER_API_KEY=..., and if you need them
  # --env OUTRIDER_ADMIN_KEY=... and --env HF_TOKEN=...
  run_options:
    - --user 0  # only ssh_user and root can read Ray's token; drop this if ssh_user has uid 1000, as the image's does
    - --ulimit nofile=65536:65536
    - --no-healthcheck  # the check in the image is for a container that runs `outrider serve`
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps ranks off it
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: &image YOUR_IMAGE  # with Docker, the NVIDIA driver and the NVIDIA Container Toolkit
  one_gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 12, GPU: 1}
    node_config:
      machineType: a2-highgpu-1g  # an A100
      scheduling:
        - onHostMaintenance: TERMINATE
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            sourceImage: *image
  eight_gpus:
    min_workers: 0
    max_workers: 0  # raise it for a layout of 8 GPUs, and set that of one_gpu to 0
    resources: {CPU: 96, GPU: 8}
    node_config:
      machineType: a2-ultragpu-8g  # 8 A100s of 80 GB
      scheduling:
        - onHostMaintenance: TERMINATE
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 1000
            sourceImage: *image
setup_commands: []
head_setup_commands:
  - pip install --user google-api-python-client cryptography
worker_setup_commands: []
# The dashboard stays on loopback: `ray dashboard` tunnels to it.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
