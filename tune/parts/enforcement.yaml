# The budget enforced with probability q: section 9-A, Figures 12 and 13.
# The paper does not list the λ of these curves, so they follow its main grid.
extends: main.yaml  # q = 0 and q = 1
grids:
  - {defense: ads-c, strength: [0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3], enforcement: [0.9, 0.7, 0.5, 0.3]}
  - {attack: hard, defense: ads-c, strength: 3, enforcement: [1, 0.9, 0.7, 0.5, 0.3]}
  - {attack: hard, defense: none}
