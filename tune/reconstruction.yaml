# Reconstruction settings on the demo network, with every query inside the pixels' range.
format_version: 1
kind: extraction
victim:
  demo: digits
  bounds: [0, 1]
grid:
  seeds: [0, 1, 2]
  max_queries: [1e5, 1e6, 5e6]
  marks_per_parameter: [1.25, 2.5]
  growth_steps: [0, 8]
