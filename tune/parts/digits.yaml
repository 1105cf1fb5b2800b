# Fully connected networks on scikit-learn's digits, with the default recipes and a calibrated ε.
extends: paper.yaml
data: {name: digits}
teacher: {architecture: mlp-wide}
proxy: {architecture: mlp}
student: {architecture: mlp}
