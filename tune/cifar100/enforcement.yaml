name: cifar100-enforcement
extends: [../parts/cifar100.yaml, ../parts/enforcement.yaml, ../parts/saturation.yaml]
grids:
  - {defense: ads-c, strength: 10, enforcement: [1, 0.9, 0.7, 0.5, 0.3]}
