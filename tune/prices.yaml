# Curves and prices on digits: five attackers over rising budgets, with and without ADS-C.
name: digits-prices
extends: parts/digits.yaml
grids:
  - {attack: [hard, active], defense: none, max_queries: &budgets [20, 80, 320, 1280]}
  - {attack: [soft, linear_odds, kernel_odds], defense: ads-c, strength: [0, 10], max_queries: *budgets}
