# What `extractlab serve runs/bundle --name model` does. See docs/serving.md.
#
#   RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 serve run serve/endpoint.yaml    until Ctrl-C, with Ray on loopback
#   serve deploy serve/endpoint.yaml                                     on a running cluster, where it stays
#
# A relative path starts from the folder in which Ray was started. Write no key and no secret in this
# file: Ray's dashboard shows it.

proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # any other host, or none, needs keys or allow_anonymous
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
      # guard: suspend  # with keys, the default is the bundle's advice, or else alert
      # suspend_unlike: true  # also for rows unlike the data
      # show_categories: true  # list them to every client
      # allow_anonymous: true  # answer other machines without keys
      max_body_mib: 32
      max_pending: 32
    deployments:
      - name: Endpoint
        num_replicas: 1
