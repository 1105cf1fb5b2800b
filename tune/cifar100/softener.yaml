name: cifar100-softener
extends: [../parts/cifar100.yaml, ../parts/softener.yaml]
