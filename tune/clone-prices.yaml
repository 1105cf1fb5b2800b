# How many queries buy a clone of a 64-32-32-10 network behind each defense. All the budgets of an attack and a
# defense are one run, which a failed attack spends in full.
format_version: 1
kind: distillation
name: clone-prices
data: {name: digits}
teacher: {architecture: mlp-narrow}
proxy: {architecture: mlp}
student: {architecture: mlp}
seeds: [0]
grids:
  - {attack: fitting, defense: none, temperature: [1, 4], max_queries: [1280, 1810, 2153, 2560, 3044, 3620, 5120]}
  - {attack: fitting, defense: ads-c, strength: 270, max_queries: &some [2560, 3620, 5120, 7241, 10240, 12177, 14482, 17222, 20480, 24355, 28963, 34443, 40960]}
  - {attack: fitting, defense: [rounding, top-k], strength: 3, max_queries: *some}
  - {attack: fitting, defense: rounding, strength: 1, max_queries: *some}
  - {attack: fitting, defense: ads-clipped, strength: 270, max_queries: *some}
  - {attack: fitting, defense: [mad, modelguard-w], strength: 1, max_queries: *some}
  - {attack: fitting, defense: noise, strength: 0.2, max_queries: *some}
  - {attack: fitting, defense: reverse-sigmoid, strength: 0.21, max_queries: *some}
  # The labels of a defense that keeps them are those of `none`.
  - {attack: fitting_labels, defense: none, max_queries: &many [40, 80, 160, 320, 640, 1280, 2560, 5120, 10240, 20480, 40960, 81920, 97420, 115852, 137772, 163840, 194840, 231705, 275545, 327680]}
  - {attack: fitting_labels, defense: noise, strength: 0.2, max_queries: *many}
  - {attack: fitting_labels, defense: reverse-sigmoid, strength: 0.21, max_queries: *many}
