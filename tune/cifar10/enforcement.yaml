name: cifar10-enforcement
extends: [../parts/cifar10.yaml, ../parts/enforcement.yaml]
