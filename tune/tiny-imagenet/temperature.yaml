# Softening alone: section 6-A reports this one temperature for Tiny-ImageNet.
name: tiny-imagenet-temperature
extends: ../parts/tiny-imagenet.yaml
grids:
  - {defense: none, temperature: 4}
