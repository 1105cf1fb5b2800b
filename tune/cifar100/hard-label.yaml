name: cifar100-hard-label
extends: [../parts/cifar100.yaml, ../parts/hard-label.yaml]
