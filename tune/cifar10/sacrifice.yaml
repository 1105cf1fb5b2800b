name: cifar10-sacrifice
extends: [../parts/cifar10.yaml, ../parts/sacrifice.yaml]
