"""Rules for convolutions, and for ops that work on each channel's map."""

from math import prod

import numpy as np

from thinner.graph.flow import Flow, einsum_rule, op_rule


@op_rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution _convolution")
def convolution(flow: Flow) -> None:
    """A depthwise convolution loses whole groups. Any other loses the same positions in each group."""
    weight, groups = flow["weight"], flow["groups"]
    transposed = bool(flow["transposed"]) or "transpose" in flow.op.name
    whole, within, *kernel = flow.axes(weight)
    dim = flow.x.ndim - len(kernel) - 1
    axes = flow.axes()
    flow.freeze(*kernel, *axes[dim + 1 :])
    # The weight's first axis spans all groups on one side of the layer; its second, one group on the other.
    if 1 < groups == len(axes[dim]):
        flow.tie(whole, np.repeat(axes[dim], len(whole) // groups))
        flow.sized("groups", axes[dim])
        flow.freeze(within)
        channels = np.repeat(whole, len(within)) if len(within) > 1 else whole
    else:
        flow.tie(whole, np.tile(whole[: len(whole) // groups], groups))
        spread = within if groups == 1 else np.tile(within, groups)
        consumed, channels = (whole, spread) if transposed else (spread, whole)
        flow.tie(axes[dim], consumed)
        flow.reduces(flow.x, dim)
        flow.reduces(weight, 0 if transposed else 1)
        flow.facts.sources.append((weight, 1 if transposed else 0))
    if flow["bias"]:
        flow.tie(channels, flow.axes(flow["bias"])[0])
    positions = (flow.x if transposed else flow.out).shape[dim + 1 :]
    flow.costs(*axes[:dim], whole, within, times=prod(positions) * prod(weight.shape[2:]))
    flow.emit([*axes[:dim], channels, *[None] * len(kernel)])


@op_rule("convolution_backward")
def convolution_backward(flow: Flow) -> None:
    """A model that takes a gradient as it runs pays for the convolution again. No cut follows it."""
    flow.freeze_inputs()
    samples, _, *positions = flow["input" if flow["transposed"] else "grad_output"].shape
    flow.costs(times=samples * prod(positions) * prod(flow["weight"].shape) * sum(flow["output_mask"][:2]))


_POOLS = (
    "max_pool# max_pool#_with_indices avg_pool# adaptive_avg_pool# _adaptive_avg_pool# adaptive_max_pool#"
)
_RESAMPLERS = "upsample_nearest# _upsample_nearest_exact# reflection_pad# replication_pad#"
for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    _names = f"{_POOLS} {_RESAMPLERS} upsample_{_linear}#".replace("#", f"{_rank}d")
    einsum_rule(_names, f"...{'_' * _rank}->...{'_' * _rank}")
einsum_rule("upsample_bicubic2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa", "...__->...__")
einsum_rule("max_unpool2d", "...__,...__->...__")
einsum_rule("torchvision::roi_align", "_c__,__->_c__")


@op_rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(flow: Flow) -> None:
    maps = "_" * (flow.x.ndim - 2)
    flow.einsum(f"bc{maps},b{maps}_->bc{maps}")


@op_rule("im2col pixel_unshuffle")
def space_to_channels(flow: Flow) -> None:
    """Each channel becomes one for each position of a patch."""
    *batch, channels, height, width = flow.axes()
    made, *maps = flow.out.shape[len(batch) :]
    flow.freeze(height, width)
    flow.emit([*batch, np.repeat(channels, made // len(channels)), *[None] * len(maps)])


@op_rule("col2im pixel_shuffle")
def channels_to_space(flow: Flow) -> None:
    """The channels that make up one patch go together."""
    batch = flow.axes()[: flow.out.ndim - 3]
    channels, *maps = flow.axes()[len(batch) :]
    area = len(channels) // flow.out.shape[-3]
    flow.freeze(*maps)
    flow.tie(channels, np.repeat(channels[::area], area))
    flow.emit([*batch, channels[::area], None, None])


@op_rule("channel_shuffle native_channel_shuffle")
def channel_shuffle(flow: Flow) -> None:
    batch, channels, *maps = flow.axes()
    groups = channels.reshape(flow["groups"], -1)
    flow.tie(*groups)
    flow.emit([batch, groups.T.ravel(), *maps])
