# Several models behind one set of keys, on as many replicas as the load needs. See docs/serving.md.
# Every replica holds every model, and a key's budget is spent on all of them together.

proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false

applications:
  - name: extractlab
    route_prefix: /
    import_path: extractlab.serve.deployment:build
    args:
      models:
        model: runs/bundle
        model-labels:
          bundle: runs/bundle
          labels_only: true
          input_step: 0.0625
      keys: keys.txt
    deployments:
      - name: Endpoint
        ray_actor_options:
          num_cpus: 1  # also the number of PyTorch's threads
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 2  # keep it well below max_pending, where 503s begin
          look_back_period_s: 15
          upscale_delay_s: 5
          downscale_delay_s: 300
