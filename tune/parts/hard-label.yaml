# The attacker who reads only the label: section 8-E.
grids:
  - {attack: hard, defense: none}
  - {attack: [soft, hard], defense: ads-c, strength: [2, 3]}
