name: cifar100-main
extends: [../parts/cifar100.yaml, ../parts/main.yaml, ../parts/saturation.yaml]
