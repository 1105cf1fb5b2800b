# The paper's main experiment in small. It needs no download and no GPU.
name: digits
extends: parts/digits.yaml
grids:
  - {defense: [ads, ads-c], strength: [0.35, 1, 3, 10]}
  - {attack: hard, defense: none}
