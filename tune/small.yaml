# A first sweep, on a network small enough to copy in seconds.
format_version: 1
kind: extraction
victim:
  balanced: [8, 6, 3]
grid:
  seeds: [0, 1, 2]
  max_queries: [2000, 20_000, 400_000]
