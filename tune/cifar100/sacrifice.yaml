name: cifar100-sacrifice
extends: [../parts/cifar100.yaml, ../parts/sacrifice.yaml]
