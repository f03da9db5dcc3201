# Runs jetray on your own machines. Fill in the addresses and the login, then, from this directory:
#
#   ray up cluster.yaml
#
# Each host needs Linux, rsync, and Python 3.11 to 3.14 with venv.
# docs/operations/deploying.md has the rest.

cluster_name: jetray

provider:
  type: external
  module: jetray.actors.hosts.autoscaler.provider.HostList
  head_ip: 192.0.2.10 # runs Ray's head and the autoscaler; no messages pass through it
  # Three hold storage nodes at first. Any more are spare, and are taken up as they are needed.
  worker_ips: [192.0.2.11, 192.0.2.12, 192.0.2.13]

auth:
  ssh_user: YOUR_LOGIN
  ssh_private_key: ~/.ssh/id_ed25519 # it is copied to the head, which sets up the others

head_node_type: head
available_node_types:
  head: {node_config: {}, resources: {}, min_workers: 0, max_workers: 0}
  host:
    node_config: {}
    resources: {CPU: 2, jetray_host: 1} # CPU is what the autoscaler expects of a spare host
    min_workers: 3 # the number of storage nodes to keep
    max_workers: 100
max_workers: 100
upscaling_speed: 1.0
idle_timeout_minutes: 1 # before a host with no node and no worker is let go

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

# A host whose ~/.bashrc exports JETRAY_VENV uses the jetray in that virtualenv, and installs nothing.
setup_commands:
  - test -n "$JETRAY_VENV" || python3 "${JETRAY_SOURCE:-$HOME/jetray-upload}/actors/hosts/install.py"
  - >-
    grep -q jetray-venv ~/.bashrc ||
    echo 'export PATH="${JETRAY_VENV:-$HOME/jetray-venv}/bin:$PATH"' >> ~/.bashrc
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

# Ray gives no defaults to a file that names its own provider. It also warns that it drops
# `head_node` and `worker_nodes`, which it has added by itself.
initialization_commands: []
cluster_synced_files: []
file_mounts_sync_continuously: false
rsync_filter: []
