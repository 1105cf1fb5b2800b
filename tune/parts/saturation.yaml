# Unmodified ADS into saturation: section 5-D, Figure 5. The paper names no λ between 3 and 10.
grids:
  - {defense: ads, strength: 10}
