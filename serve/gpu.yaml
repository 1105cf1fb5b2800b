# Two endpoints that share one GPU and scale apart, at /full/v2/... and /labels/v2/... See docs/serving.md.
# Fractions only place replicas: Ray does not divide a GPU's memory. Without a GPU, replicas wait for one.

proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false

applications:
  - name: full
    route_prefix: /full
    import_path: extractlab.serve.deployment:build
    args:
      models:
        model: runs/bundle
    deployments:
      - name: Endpoint
        num_replicas: 2
        ray_actor_options: {num_cpus: 0.5, num_gpus: 0.25}

  - name: labels
    route_prefix: /labels
    import_path: extractlab.serve.deployment:build
    args:
      models:
        model: {bundle: runs/bundle, labels_only: true}
    deployments:
      - name: Endpoint
        num_replicas: 1
        ray_actor_options: {num_cpus: 0.5, num_gpus: 0.5}
