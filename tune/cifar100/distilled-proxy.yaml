# A proxy distilled from the teacher is as blind to margins as one trained on labels: the end of section 5.
# The result is the rank correlation in diagnosis.json. The paper gives no recipe, so this is the student's.
name: cifar100-distilled-proxy
extends: ../parts/cifar100.yaml
proxy:
  architecture: resnet20
  recipe: {epochs: 50, learning_rate: 0.1, batch_size: 512}
  learns_from: teacher
