# Your own machines as one cluster. Each needs SSH, rsync, curl, the same Python (3.11 or newer, with venv) and
# one folder that all have mounted. Fill in the addresses, the user and that folder, then run
# `ray up cluster-local.yaml` in this folder. See docs/clusters.md.
cluster_name: extractlab-local
auth_mode: token

provider:
  type: local
  # Give addresses on a private network. MLflow listens on the head's, and has no login.
  head_ip: 192.168.0.10
  worker_ips: [192.168.0.11, 192.168.0.12]

auth:
  ssh_user: ubuntu
  # It is copied to the head, which starts the workers with it. Make a key for this alone.
  ssh_private_key: ~/.ssh/extractlab

file_mounts:
  ~/extractlab-source/extractlab: extractlab
  ~/extractlab-source/pyproject.toml: pyproject.toml
  ~/extractlab-source/README.md: README.md
  ~/tune: tune
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - test -x ~/extractlab-venv/bin/python || python3 -m venv ~/extractlab-venv
  - >-
    printf '%s\n'
    'export PATH=~/extractlab-venv/bin:$PATH'
    'export EXTRACTLAB_JOBS=/mnt/shared/extractlab RAY_ADDRESS=auto'
    'export RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI='
    'test ! -e ~/.extractlab-mlflow || . ~/.extractlab-mlflow'
    > ~/.extractlab-env
  - grep -qF .extractlab-env ~/.bashrc || echo '. ~/.extractlab-env' >> ~/.bashrc
  - mkdir -p "$EXTRACTLAB_JOBS"

# The workers get the head's versions.
head_setup_commands:
  - pip install ~/extractlab-source'[onnx]'
  - pip freeze --exclude extractlab > "$EXTRACTLAB_JOBS/versions.txt"
worker_setup_commands:
  - pip install --constraint "$EXTRACTLAB_JOBS/versions.txt" ~/extractlab-source'[onnx]'

# `ray stop` ends every Ray that this user runs on the machine.
head_start_ray_commands:
  # The third word of SSH_CONNECTION is head_ip.
  - set -- $SSH_CONNECTION; echo "export MLFLOW_HOST=$3 MLFLOW_TRACKING_URI=http://$3:5000" > ~/.extractlab-mlflow
  # SQLite is not safe on a network disk, so MLflow's database is on the head's own. One in the shared folder is taken over.
  - mkdir -p ~/mlflow && { test -e ~/mlflow/mlflow.db || test ! -e "$EXTRACTLAB_JOBS/mlflow.db" || cp "$EXTRACTLAB_JOBS/mlflow.db" ~/mlflow/; }
  # MLflow refuses requests to an address outside the private ranges unless it is told of it.
  - >-
    curl -fs "$MLFLOW_TRACKING_URI/health" || { cd "$EXTRACTLAB_JOBS" &&
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false setsid --fork
    mlflow server --host "$MLFLOW_HOST" --port 5000 --workers 1 --backend-store-uri "sqlite:///$HOME/mlflow/mlflow.db"
    --allowed-hosts "$MLFLOW_HOST:5000,localhost:*,127.0.0.1:*" --cors-allowed-origins "$MLFLOW_TRACKING_URI"
    < /dev/null >> mlflow.log 2>&1 &&
    curl -fs --retry 100 --retry-delay 3 --retry-connrefused "$MLFLOW_TRACKING_URI/health"; }
  - ray stop
  # With the local provider, Ray 2.61's newer autoscaler takes the head for dead and starts no worker.
  - RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - echo "export MLFLOW_TRACKING_URI=http://$RAY_HEAD_IP:5000" > ~/.extractlab-mlflow
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
