# Constant temperature, alone and with unmodified ADS: section 6, Figure 7.
# The paper says only that λ runs from 0 to 0.5. These are the values of its main grid in that range.
grids:
  - {defense: none, temperature: [2, 4]}
  - {defense: ads, strength: [0.1, 0.2, 0.35, 0.5], temperature: [1, 2, 4]}
