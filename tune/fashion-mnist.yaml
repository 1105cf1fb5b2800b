# ADS-C with small convolutional networks, at a size that suits a laptop.
name: fashion-mnist
extends: parts/paper.yaml
data: {name: fashion-mnist, download: true, train_rows: 20_000}
teacher:
  architecture: cnn-wide
  recipe: {epochs: 10}
proxy:
  architecture: cnn
  # Strong weight decay keeps the proxy less sure than the teacher. docs/defenses.md says why that matters.
  recipe: {epochs: 2, weight_decay: 0.02}
student:
  architecture: cnn
  recipe: {epochs: 5}
grids:
  - {defense: ads-c, strength: [3, 10]}
  - {attack: hard, defense: ads-c, strength: 10}
