# The gated softener before ADS-C, against ADS-C alone: section 8-D, appendix D, Figure 11.
grids:
  - {defense: ads-c, strength: [0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3]}
  - {defense: ads-c, strength: [0, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3], gate: [0.5, 0.6, 0.7, 0.8, 0.9]}
