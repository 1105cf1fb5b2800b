"""Small convolutional networks that train on one processor core."""

import math

from torch import nn

from extractlab.rows.pictures import Image

LARGEST_MAP = 8  # pixels along the longer side of what the dense layers read
FEWEST_STAGES = 2


def cnn(image: Image, classes: int, width: int, hidden: int) -> nn.Sequential:
    """A convolutional network, (n, C, H, W) -> (n, K).

    The first stage has `width` channels, and each later one twice that.
    """
    layers: list[nn.Module] = []
    channels, height, across, stages = image.channels, image.height, image.width, 0
    while stages < FEWEST_STAGES or max(height, across) > LARGEST_MAP:
        outputs = 2 * width if stages else width
        layers.append(nn.Conv2d(channels, outputs, 3, padding=1, bias=False))
        # Pooling comes first, so that the rest of the stage has a quarter of the work.
        if max(height, across) > LARGEST_MAP / 2:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
            height, across = math.ceil(height / 2), math.ceil(across / 2)
        layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
        channels, stages = outputs, stages + 1
    dense = [nn.Linear(channels * height * across, hidden), nn.ReLU(), nn.Linear(hidden, classes)]
    return nn.Sequential(*layers, nn.Flatten(), *dense)
