# What `extractlab serve runs/bundle --name model` does. See docs/serving.md.
#
#   serve run serve/endpoint.yaml        until Ctrl-C
#   serve deploy serve/endpoint.yaml     on a running cluster, where it stays
#
# A relative path starts from the folder in which Ray was started. Write no key and no secret in this
# file: Ray's dashboard shows it.

proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # without this, Serve listens on every interface
  port: 8000
logging_config:
  enable_access_log: false

applications:
  - name: extractlab
    route_prefix: /
    import_path: extractlab.serve.deployment:build
    args:
      models:
        model: runs/bundle  # a folder, or a URI such as models:/digits@production
      # keys: keys.txt
      # ledger: keys.txt.ledger
      # guard: suspend  # or alert. It needs keys
      # suspend_unlike: true  # also for rows unlike the data
      max_body_mib: 32
      max_pending: 32
    deployments:
      - name: Endpoint
        num_replicas: 1
