# Sensitivity to the margin floor m: appendix C, Figure 16.
grids:
  - {defense: ads-c, strength: [1, 2], floor: [0.01, 0.05, 0.1, 0.2]}
