# What cross-layer extraction and the sign search's replicas buy where two neurons never switch.
format_version: 1
kind: extraction
victim:
  balanced: [32, 32, 32, 32, 10]
  persistent: {1: 2}
grid:
  seeds: [0, 1, 2]
  max_queries: [1e6, 5e6]
  cross_layer: [true, false]
  replicas: [1, 3]
