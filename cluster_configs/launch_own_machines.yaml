# Machines of your own, on a private network, each with SSH and Docker. Fill in what starts with YOUR_.
#   ray up cluster_configs/launch_own_machines.yaml
cluster_name: outrider
auth_mode: token
provider:
  type: local
  head_ip: YOUR_HEAD_ADDRESS
  worker_ips: [YOUR_WORKER_ADDRESS]
auth:
  ssh_user: YOUR_USER
  ssh_private_key: YOUR_KEY_FILE  # with no passphrase; the head's container gets a copy, to start the workers
docker:
  image: YOUR_REGISTRY/outrider:cuda  # docker/Dockerfile, built and pushed
  container_name: outrider
  # Keys go here, and never in a Serve config: --env OUTRIDER_API_KEY=..., and if you need them
  # --env OUTRIDER_ADMIN_KEY=... and --env HF_TOKEN=...
  run_options:
    - --user 0  # only ssh_user and root can read Ray's token; drop this if ssh_user has uid 1000, as the image's does
    - --ulimit nofile=65536:65536
    - --no-healthcheck  # the check in the image is for a container that runs `outrider serve`
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
# The dashboard stays on loopback: `ray dashboard` tunnels to it.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
