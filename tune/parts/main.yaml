# ADS against ADS-C over the λ grid: sections 5, 8-B, 8-C and 8-F, Table 2, Figures 9 and 10.
grids:
  - {defense: [ads, ads-c], strength: [0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3]}
