"""`train.short_axis_first`: a faster way to compute the same convolutions on a CPU.

The CPU's kernels work along the last axis, and are several times slower when that is short, as it is in a slab
of slices. So the network permutes its input to have the shortest axis first, each kernel likewise, and its output
back. The weights stay as MONAI stores them, so a checkpoint means the same with and without this.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from segpilot.runtime.tensors import map_tensors

MANY_CLASSES = 32  # from here on, a CPU's softmax is faster with the classes as the last axis in memory


def put_short_axis_first(network: torch.nn.Module, patch_size: Sequence[int]) -> None:
    """Change a convolutional network in place. Its results change only by rounding."""
    shortest = int(np.argmin(patch_size))
    order = [shortest] + [axis for axis in range(3) if axis != shortest]
    if any(isinstance(module, _PermutedConv3d) for module in network.modules()):
        return
    for module in network.modules():
        if isinstance(module, torch.nn.Conv3d):
            module.__class__ = _PermutedConv3d
            vars(module)["order"] = order
        elif isinstance(module, torch.nn.ConvTranspose3d):
            module.__class__ = _PermutedConvTranspose3d
            vars(module)["order"] = order
        elif type(module) is torch.nn.GELU:
            module.__class__ = _ChannelsLastGELU
    network.register_forward_pre_hook(partial(_permute_input, order))
    network.register_forward_hook(partial(_permute_output, np.argsort(order).tolist()))


def _permute(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Put the last three dimensions into this order."""
    leading = tensor.ndim - 3
    return tensor.permute(*range(leading), *(leading + axis for axis in order))


def _permute_input(order: list[int], network: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return _permute(inputs[0], order).contiguous()


def _permute_output(order: list[int], network: torch.nn.Module, inputs: Any, output: Any) -> Any:
    def permute(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim < 5:
            return tensor
        if network.training and tensor.shape[1] >= MANY_CLASSES:  # the loss is faster on channels-last logits
            return _permute(tensor, order)
        return _permute(tensor, order).contiguous()

    return map_tensors(permute, output)


def _permute_kernel(weight: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Permute a kernel into channels-last memory, which its output inherits. `contiguous` would skip one channel."""
    return _permute(weight, order).clone(memory_format=torch.channels_last_3d)


def _in_order(values: Any, order: list[int]) -> list[int]:
    return [values[axis] for axis in order]


class _PermutedConv3d(torch.nn.Conv3d):
    order: list[int]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.kernel_size == self.stride == (1, 1, 1) and self.groups == 1 and not any(self.padding):
            # torch's fp32 kernel for this drops the channels-last layout. With many classes, the copies back are slow.
            return functional.linear(input.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)

        weight = _permute_kernel(self.weight, self.order)
        convolve = partial(
            functional.conv3d,
            weight=weight,
            bias=self.bias,
            stride=_in_order(self.stride, self.order),
            padding=_in_order(self.padding, self.order),
            dilation=_in_order(self.dilation, self.order),
            groups=self.groups,
        )
        # torch 2.13's bf16 gives wrong weight gradients where the input is shorter than the kernel.
        if self.training and any(np.less(input.shape[2:], weight.shape[2:])):
            with torch.autocast("cpu", enabled=False):
                return convolve(input.to(weight.dtype))
        return convolve(input)


class _ChannelsLastGELU(torch.nn.GELU):
    """torch takes its fast kernel only for a contiguous tensor, which this view of a channels-last one is."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class _PermutedConvTranspose3d(torch.nn.ConvTranspose3d):
    order: list[int]

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        return functional.conv_transpose3d(
            input,
            _permute_kernel(self.weight, self.order),
            self.bias,
            stride=_in_order(self.stride, self.order),
            padding=_in_order(self.padding, self.order),
            output_padding=_in_order(self.output_padding, self.order),
            groups=self.groups,
            dilation=_in_order(self.dilation, self.order),
        )
