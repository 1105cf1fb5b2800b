# Margin-ranked sacrifice against stochastic sacrifice at λ = 3: section 9-B, Figure 14.
# The paper does not give the margins below which it sacrifices rows. These, in log-units, are ours.
grids:
  - {defense: ads-c, strength: 3, sacrifice: [0, 0.25, 0.5, 1, 2]}
  - {defense: ads-c, strength: 3, enforcement: [0.9, 0.7]}
