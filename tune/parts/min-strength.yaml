# Defensive flipping with a minimum λ: section 9-B, Figure 14. These are the two λ_min that the text names.
grids:
  - {attack: [soft, hard], defense: ads-c, strength: 3, min_strength: [0, 0.05, 0.2]}
  - {attack: hard, defense: none}
