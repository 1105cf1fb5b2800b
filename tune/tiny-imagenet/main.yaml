name: tiny-imagenet-main
extends: [../parts/tiny-imagenet.yaml, ../parts/main.yaml]
