name: cifar10-min-strength
extends: [../parts/cifar10.yaml, ../parts/min-strength.yaml]
