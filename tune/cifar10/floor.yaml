name: cifar10-floor
extends: [../parts/cifar10.yaml, ../parts/floor.yaml]
