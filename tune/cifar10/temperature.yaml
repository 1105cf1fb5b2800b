name: cifar10-temperature
extends: [../parts/cifar10.yaml, ../parts/temperature.yaml]
grids:
  - {defense: none, temperature: [6, 8, 10, 12]}
