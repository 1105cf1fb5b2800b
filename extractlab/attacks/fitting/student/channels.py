"""Changes the channels of a student's convolutions without changing its function, as `pruning` does units."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from extractlab.attacks.fitting.student.convolutions import height_above
from extractlab.attacks.fitting.student.network import Network
from extractlab.attacks.fitting.student.pruning import eliminate

MOST_VALUES = 2**19  # of the pictures on which channels are compared. Each place in them is a sample
LEAST_ON = 0.1  # the share of those places at which a mirrored channel is on
EVEN_ODDS = 0.05  # channels that are off at a smaller share are about equally likely to be mirrored
TINY = 1e-12


def without_spare_channels(network: Network, x: Tensor, tolerance: float, most: Sequence[int]) -> Network:
    """The network without the channels that the others can replace by least squares, on `x`, (n, d).

    A channel goes if that changes the next layer's pre-activations by under that share of their spread,
    or if its convolution has more than the `most` that it may keep.
    """
    if (convolutions := network.convolutions) is None:
        return network
    x, chain = _sample(x), list(network.chain)
    inputs, values = convolutions.trace(x.to(chain[0]), network.activate)
    variances = [z.var(dim=(0, 2, 3), correction=0).sum() for z in values[1:]]
    variances.append(network.trace(x)[1][0].var(dim=0, correction=0).sum())
    for depth, (maps, variance) in enumerate(zip(inputs[1:], variances, strict=True)):
        features, out = maps.movedim(1, -1).flatten(0, 2).double(), chain[depth + 1]
        basis, short = torch.linalg.qr(out[:-1].reshape(maps.shape[1], -1).double().T)
        effect = torch.eye(len(short)).to(short) / variance.clamp(min=1e-30)
        kept, outgoing = eliminate(features, short.T, maps.shape[1], effect, tolerance, most[depth])
        chain[depth] = chain[depth][:, kept]
        chain[depth + 1] = torch.cat([(outgoing @ basis.T).reshape(-1, out.shape[1]).to(out), out[-1:]])
    return _with_chain(network, chain)


def with_more_channels(
    network: Network, channels: Sequence[int], share: float, source: torch.Generator
) -> Network:
    """About the same function with at least so many `channels` in each convolution.

    One channel often stands for several of the victim's that are alike, and a random new one seldom takes a
    part of that over. So the new ones are halves of old ones, which are moved apart at random by that
    `share` of their weights.
    """
    chain = list(network.chain)
    for depth, wanted in enumerate(channels):
        while (count := chain[depth].shape[1]) < wanted:
            into, out = chain[depth].clone(), chain[depth + 1]
            by_channel = out[:-1].reshape(count, -1).clone()
            effects = (into.norm(dim=0) * by_channel.norm(dim=1)).cpu() + TINY
            split = torch.multinomial(effects, min(count, wanted - count), generator=source).to(into.device)
            halves, by_channel[split] = into[:, split] / 2**0.5, by_channel[split] / 2**0.5
            noise = torch.randn(halves.shape, generator=source).to(halves)
            apart = share * halves.square().mean(dim=0).sqrt() * noise
            into[:, split] = halves - apart
            chain[depth] = torch.cat([into, halves + apart], dim=1)
            rows = torch.cat([by_channel, by_channel[split]]).view(-1, out.shape[1])
            chain[depth + 1] = torch.cat([rows, out[-1:]])
    return _with_chain(network, chain)


def with_mirrored_channels(
    network: Network, counts: Sequence[int], x: Tensor, source: torch.Generator
) -> Network:
    """The same function with up to so many more channels: negated old ones, whose weights out are zero.

    A channel can settle with the wrong sign. And one of the victim's that is nearly always on is first learnt
    as a linear one, on whose bend no gradient acts. So those that are seldom off at the points `x`, (n, d),
    are the likeliest to be mirrored, and the bias of each new one is raised until it is on at some.
    """
    if (convolutions := network.convolutions) is None:
        return network
    chain = list(network.chain)
    values = convolutions.trace(_sample(x).to(chain[0]), network.activate)[1]
    for depth, (count, z) in enumerate(zip(counts, values, strict=True)):
        into, out = chain[depth], chain[depth + 1]
        odds = (EVEN_ODDS + (z <= 0).float().mean(dim=(0, 2, 3)).cpu()) ** -2
        chosen = torch.multinomial(odds, min(count, len(odds)), generator=source).to(into.device)
        mirrors = -into[:, chosen]
        mirrors[-1] += height_above(z[:, chosen], LEAST_ON)
        chain[depth] = torch.cat([into, mirrors], dim=1)
        rows = len(chosen) * (len(out) - 1) // into.shape[1]
        chain[depth + 1] = torch.cat([pad(out[:-1], (0, 0, 0, rows)), out[-1:]])
    return _with_chain(network, chain)


def with_even_kernels(network: Network) -> Network:
    """The same function with kernels of about length 1, if the activation is not smooth.

    The lasso shortens them round after round, and the dense layers grow in return. All weights move at one
    rate, so the kernels would be shaken while the others stand still.
    """
    chain = list(network.chain)
    for depth in range(0 if network.activation.smooth else len(network.shape.stages)):
        into, out = chain[depth], chain[depth + 1]
        by_channel, lengths = out[:-1].reshape(into.shape[1], -1), into.norm(dim=0) + TINY
        effects = lengths * by_channel.norm(dim=1) + TINY
        gains = (effects / effects.mean()).sqrt() / lengths
        chain[depth] = into * gains
        chain[depth + 1] = torch.cat([(by_channel / gains[:, None]).view(-1, out.shape[1]), out[-1:]])
    return _with_chain(network, chain)


def _sample(x: Tensor) -> Tensor:
    return x[-max(1, MOST_VALUES // x.shape[1]) :]


def _with_chain(network: Network, chain: Sequence[Tensor]) -> Network:
    if (convolutions := network.convolutions) is None:
        return network
    kernels = tuple(chain[: len(convolutions.stages)])
    pairs = zip(convolutions.stages, kernels, strict=True)
    stages = tuple(replace(stage, channels=kernel.shape[1]) for stage, kernel in pairs)
    convolutions = replace(convolutions, stages=stages, kernels=kernels)
    return replace(network, layers=tuple(chain[len(stages) :]), convolutions=convolutions)
