# Runs jetray on EC2. NOT RUN: this file is checked against Ray's schema, and has never met AWS.
#
#   pip install boto3 && ray up cluster-aws.yaml
#
# Fill in the region, the image and the network that your clients are on.

cluster_name: jetray

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a,us-east-1b,us-east-1c
  # An instance that is let go is stopped, and started again with its disk when one is needed.
  cache_stopped_nodes: true
  # Or a change to a node_config would replace every instance at once.
  disable_launch_config_check: true
  security_group:
    GroupName: jetray
    IpPermissions:
      - {IpProtocol: tcp, FromPort: 4222, ToPort: 4222, IpRanges: [{CidrIp: 172.31.0.0/16}]}

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    node_config:
      InstanceType: m7i.large
      ImageId: &image YOUR_UBUNTU_24_04_AMI
      # The data is on the root volume, which outlives its instance.
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 50, VolumeType: gp3, Encrypted: true, DeleteOnTermination: false}
    resources: {CPU: 0}
    max_workers: 0
  host:
    node_config:
      InstanceType: m7i.xlarge
      ImageId: *image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true, DeleteOnTermination: false}
    resources: {CPU: 4, jetray_host: 1}
    min_workers: 3 # the number of storage nodes to keep
    max_workers: 9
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
  - >-
    python3 -m venv ~/jetray-venv &&
    ~/jetray-venv/bin/pip install --quiet --constraint ~/jetray-upload/requirements.lock
    ~/jetray-source boto3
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
