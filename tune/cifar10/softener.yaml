name: cifar10-softener
extends: [../parts/cifar10.yaml, ../parts/softener.yaml]
