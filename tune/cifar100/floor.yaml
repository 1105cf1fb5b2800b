name: cifar100-floor
extends: [../parts/cifar100.yaml, ../parts/floor.yaml]
