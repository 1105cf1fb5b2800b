name: cifar100-temperature
extends: [../parts/cifar100.yaml, ../parts/temperature.yaml]
