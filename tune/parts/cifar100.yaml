# Table 4's recipes for CIFAR-100. Momentum 0.9, Nesterov, weight decay 1e-4 and cosine annealing are the defaults.
# The paper does not say how it normalises pixels: each network here uses its own training rows' statistics.
extends: paper.yaml
data: {name: cifar100, download: true}
teacher:
  architecture: resnet110
  recipe: {epochs: 200, learning_rate: 0.1, batch_size: 256, warmup_epochs: 5, crop_padding: 4, flip: true}
proxy:
  architecture: resnet20
  recipe: {epochs: 50, learning_rate: 0.1, batch_size: 256, warmup_epochs: 5, crop_padding: 4, flip: true}
student:
  architecture: resnet20
  recipe: {epochs: 50, learning_rate: 0.1, batch_size: 512}
# The paper's 3e-3 suits TF32's rounding, and extractlab computes in true float32.
epsilon: calibrated
