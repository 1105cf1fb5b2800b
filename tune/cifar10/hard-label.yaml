name: cifar10-hard-label
extends: [../parts/cifar10.yaml, ../parts/hard-label.yaml]
