name: cifar100-min-strength
extends: [../parts/cifar100.yaml, ../parts/min-strength.yaml]
