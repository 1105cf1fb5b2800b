# Every defense at its usual settings against every attacker, on digits.
name: digits-rivals
extends: parts/digits.yaml
grids:
  - {attack: &all [soft, hard, sharpen, smoothing, denoiser], defense: none}
  - {attack: *all, defense: [ads, ads-c], strength: [1, 3]}
  - {attack: *all, defense: coarse, strength: [1, 0.5, 0.25]}
  - {attack: *all, defense: [rounding, top-k], strength: [1, 3]}
  - {attack: *all, defense: noise, strength: 0.2}
  - {attack: *all, defense: reverse-sigmoid, strength: 0.21, gamma: 0.2}
  - {attack: *all, defense: [mad, modelguard-w], strength: 1}
