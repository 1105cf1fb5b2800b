# Table 4's recipes for Tiny-ImageNet. Momentum 0.9, Nesterov, weight decay 1e-4 and cosine annealing are the defaults.
# The paper does not say how it normalises pixels: each network here uses its own training rows' statistics.
extends: paper.yaml
data: {name: tiny-imagenet, download: true}
teacher:
  architecture: resnet50-pretrained
  recipe: {epochs: 40, learning_rate: 0.02, batch_size: 128, warmup_epochs: 5, crop_padding: 8, flip: true}
proxy:
  architecture: resnet18
  recipe: {epochs: 60, learning_rate: 0.1, batch_size: 128, warmup_epochs: 5, crop_padding: 8, flip: true}
student:
  architecture: resnet18
  recipe: {epochs: 50, learning_rate: 0.1, batch_size: 256}
# The paper's 1e-2 suits TF32's rounding, and extractlab computes in true float32.
epsilon: calibrated
