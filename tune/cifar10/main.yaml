name: cifar10-main
extends: [../parts/cifar10.yaml, ../parts/main.yaml, ../parts/saturation.yaml]
