# What every experiment of the ADS-C paper shares (section 8-A and appendix E).
format_version: 1
kind: distillation
holdout: 0.1
seeds: [92, 786, 1337]
setup_seed: 0  # The paper gives no seed for its teachers, proxies and holdout split.
grids:
  - {defense: none}  # λ = 0, the undefended anchor
