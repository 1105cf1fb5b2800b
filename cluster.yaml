# An autoscaling cluster on AWS: a CPU head, and up to eight GPU workers that start when there is work.
# Put your EFS file system's name and an image below, then run `ray up cluster.yaml` in this folder. See docs/clusters.md.
# It is checked against Ray's schema, but has never been launched.
cluster_name: extractlab
max_workers: 8
idle_timeout_minutes: 10
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # Ray makes a security group that admits the cluster's own nodes, and from elsewhere only SSH.
  # Open no other port: MLflow has no login.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # The head runs each job's driver and MLflow, so its eight cores are kept free of trials and actors.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # One image for all nodes, since Ray needs the same Python on each.
      # Give its id. The head starts the workers, and its role may not look an image up by name. This prints one:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text --name \
      #     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image ami-REPLACE-ME
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 8
    # extractlab reads these to tell what the cluster can grow to. Keep them true to the instance type.
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/extractlab-source/extractlab: extractlab
  ~/extractlab-source/pyproject.toml: pyproject.toml
  ~/extractlab-source/README.md: README.md
  ~/tune: tune
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y nfs-common python3-venv sqlite3
  # The shared storage, which outlives the cluster. Its mount targets must admit NFS from the cluster's VPC.
  - >-
    EFS=fs-REPLACE-ME.efs.us-west-2.amazonaws.com;
    sudo mkdir -p /mnt/shared &&
    (mountpoint -q /mnt/shared || sudo mount -t nfs4 -o nfsvers=4.1,hard,noresvport $EFS:/ /mnt/shared) &&
    sudo install -d -o "$USER" /mnt/shared/extractlab
  - test -x ~/extractlab-venv/bin/python || python3 -m venv ~/extractlab-venv
  - >-
    printf '%s\n'
    'export PATH=~/extractlab-venv/bin:$PATH'
    'export EXTRACTLAB_JOBS=/mnt/shared/extractlab RAY_ADDRESS=auto'
    'export RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI='
    'test ! -e ~/.extractlab-mlflow || . ~/.extractlab-mlflow'
    > ~/.extractlab-env
  - grep -qF .extractlab-env ~/.bashrc || echo '. ~/.extractlab-env' >> ~/.bashrc

# A worker that starts days later still gets the head's versions.
head_setup_commands:
  - pip install ~/extractlab-source'[onnx]' boto3
  - pip freeze --exclude extractlab > "$EXTRACTLAB_JOBS/versions.txt"
worker_setup_commands:
  - pip install --constraint "$EXTRACTLAB_JOBS/versions.txt" ~/extractlab-source'[onnx]'

head_start_ray_commands:
  - echo "export MLFLOW_TRACKING_URI=http://127.0.0.1:5000" > ~/.extractlab-mlflow
  # SQLite is not safe on a network disk, so MLflow's database is on the head's own. A new head starts from the
  # copy in the shared storage, which is renewed every minute.
  - mkdir -p ~/mlflow && { test -e ~/mlflow/mlflow.db || test ! -e "$EXTRACTLAB_JOBS/mlflow.db" || cp "$EXTRACTLAB_JOBS/mlflow.db" ~/mlflow/; }
  - >-
    setsid --fork flock --nonblock ~/mlflow/backup.lock sh -c 'cd ~/mlflow; while sleep 60; do rm -f copy.db;
    sqlite3 mlflow.db ".backup copy.db" && cp copy.db "$EXTRACTLAB_JOBS/mlflow.db.new" &&
    mv "$EXTRACTLAB_JOBS/mlflow.db.new" "$EXTRACTLAB_JOBS/mlflow.db"; done' < /dev/null >> ~/mlflow/backup.log 2>&1
  - >-
    curl -fs "$MLFLOW_TRACKING_URI/health" || { cd "$EXTRACTLAB_JOBS" &&
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false setsid --fork
    mlflow server --host 0.0.0.0 --port 5000 --workers 1 --backend-store-uri "sqlite:///$HOME/mlflow/mlflow.db"
    < /dev/null >> mlflow.log 2>&1 &&
    curl -fs --retry 100 --retry-delay 3 --retry-connrefused "$MLFLOW_TRACKING_URI/health"; }
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - echo "export MLFLOW_TRACKING_URI=http://$RAY_HEAD_IP:5000" > ~/.extractlab-mlflow
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
