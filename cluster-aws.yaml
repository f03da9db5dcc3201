# Runs jetray on EC2, across three zones. NOT RUN: this file has never met AWS.
#
#   pip install boto3 && ray up cluster-aws.yaml
#
# Fill in the region, the image, your security group and a private subnet in each zone.
# docs/operations/deploying.md says what those need.

cluster_name: jetray

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true # so run `ray up` from inside the network, or set auth.ssh_proxy_command
  # An instance that is let go is stopped, and started again with its disk when one is needed.
  cache_stopped_nodes: true

auth:
  ssh_user: ubuntu

# Ray puts all instances of one type in one subnet, so each zone has a type of its own. Without
# SecurityGroupIds, Ray would make a group that opens ssh to everyone.
head_node_type: head
available_node_types:
  head:
    node_config:
      InstanceType: m7i.large
      ImageId: &image YOUR_UBUNTU_24_04_AMI
      SecurityGroupIds: &groups [YOUR_SECURITY_GROUP]
      SubnetIds: &subnet_a [YOUR_SUBNET_IN_ZONE_A]
      # The data is on the root volume, which outlives its instance.
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 50, VolumeType: gp3, Encrypted: true, DeleteOnTermination: false}
    resources: {CPU: 0}
    max_workers: 0
  host-a:
    node_config: &host
      InstanceType: m7i.xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      SubnetIds: *subnet_a
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true, DeleteOnTermination: false}
    labels: {ray.io/availability-zone: a} # the node's zone; replicas are spread over zones
    resources: {CPU: 4, jetray_host: 1}
    min_workers: 1 # all types' together are the number of storage nodes to keep
    max_workers: 3
  host-b:
    node_config: {<<: *host, SubnetIds: [YOUR_SUBNET_IN_ZONE_B]}
    labels: {ray.io/availability-zone: b}
    resources: {CPU: 4, jetray_host: 1}
    min_workers: 1
    max_workers: 3
  host-c:
    node_config: {<<: *host, SubnetIds: [YOUR_SUBNET_IN_ZONE_C]}
    labels: {ray.io/availability-zone: c}
    resources: {CPU: 4, jetray_host: 1}
    min_workers: 1
    max_workers: 3
max_workers: 9
upscaling_speed: 1.0
idle_timeout_minutes: 5

file_mounts:
  ~/jetray-upload/jetray: ./jetray
  ~/jetray-upload/actors: ./actors
  ~/jetray-upload/gateway: ./gateway
  ~/jetray-upload/compiling: ./compiling
  ~/jetray-upload/pyproject.toml: ./pyproject.toml
  ~/jetray-upload/setup.py: ./setup.py
  ~/jetray-upload/requirements.lock: ./requirements.lock
  ~/jetray-upload/README.md: ./README.md
  ~/jetray.yaml.head-only: ./jetray.yaml
# The head copies its mounts to every other host, but for those whose names end in .head-only there.
rsync_exclude: [__pycache__, "*.so", "*.head-only"]

setup_commands:
  - >-
    sudo apt-get -o DPkg::Lock::Timeout=300 update &&
    sudo apt-get -o DPkg::Lock::Timeout=300 install --yes python3-venv python3-dev gcc
  - python3 "${JETRAY_SOURCE:-$HOME/jetray-upload}/actors/hosts/install.py"
  - ~/jetray-venv/bin/pip install --quiet boto3
  - grep -q jetray-venv ~/.bashrc || echo 'export PATH="$HOME/jetray-venv/bin:$PATH"' >> ~/.bashrc
  - >- # so that `ray` and your own programs on a host find the certificates of Ray's TLS
    grep -q .jetray/tls- ~/.bashrc ||
    echo 'test ! -f ~/.jetray/tls-$(uname -n)/env || . ~/.jetray/tls-$(uname -n)/env' >> ~/.bashrc
head_setup_commands:
  - chmod 600 ~/jetray.yaml.head-only && ln -sf jetray.yaml.head-only ~/jetray.yaml
worker_setup_commands: []

# These leave a running Ray alone, so `ray up` can be run again at any time.
head_start_ray_commands:
  - >-
    jetray host start --config ~/jetray.yaml --
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --num-cpus=0 --include-dashboard=false --disable-usage-stats
  - jetray wait
worker_start_ray_commands:
  - jetray host start -- ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
