import copy

import pytest
import torch
from monai.networks.nets import DynUNet, MedNeXt, SegResNet

from segpilot.runtime.axis_order import put_short_axis_first


def dynunet(**arguments):
    strides = [[1, 1, 1], [2, 1, 1], [2, 2, 1]]
    kernels = [[3, 1, 1], [3, 3, 1], [1, 3, 3]]
    return DynUNet(3, 2, 3, kernels, strides, strides[1:], filters=[4, 4, 4], **arguments)


NETWORKS = {
    "dynunet": lambda: dynunet(norm_name="batch", res_block=True, act_name="gelu"),
    "stacked levels": lambda: dynunet(deep_supervision=True),
    "listed levels": lambda: dynunet(deep_supervision=True, deep_supr_output="list"),
    "segresnet": lambda: SegResNet(in_channels=2, blocks_down=[1, 1], blocks_up=[1]),
    "mednext": lambda: MedNeXt(3, 4, 2, kernel_size=3, blocks_down=[1], blocks_up=[1], use_residual_connection=True),
}


@pytest.mark.parametrize("patch", [(12, 8, 2), (12, 4, 6), (4, 8, 6)])
@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_gradients_and_stored_weights_are_monais(name, patch):
    torch.manual_seed(0)
    plain = NETWORKS[name]().double()
    turned = copy.deepcopy(plain)
    put_short_axis_first(turned, patch)
    put_short_axis_first(turned, patch)  # a second time changes nothing
    image = torch.randn(2, 2, *patch, dtype=torch.float64)

    outputs = [network(image) for network in (plain, turned)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        sum(part.square().mean() for part in output).backward()
    torch.testing.assert_close(*([weight.grad for weight in network.parameters()] for network in (plain, turned)))
    torch.testing.assert_close(plain.state_dict(), turned.state_dict())


def test_the_convolutions_get_the_short_axis_first_and_their_channels_last():
    network = DynUNet(3, 1, 2, [[3, 3, 1]] * 3, [1, [2, 2, 1], [2, 2, 1]], [[2, 2, 1]] * 2, filters=[4, 4, 4])
    put_short_axis_first(network, (12, 8, 1))
    seen = []
    for layer in network.input_block.conv1, network.output_block:
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert network(torch.randn(2, 1, 12, 8, 1)).shape == (2, 2, 12, 8, 1)
    assert seen[0].shape == (2, 4, 1, 12, 8)
    assert [output.stride(1) for output in seen] == [1, 1]
