"""The stand-in must itself notice what it is there for."""

import numpy as np
import pytest
import torch

from stand_in_device import DEVICE, stand_in_device


def test_it_computes_what_the_cpu_computes():
    def gradient(device):
        torch.manual_seed(0)
        layer, image = torch.nn.Conv3d(1, 2, 3).to(device), torch.rand(1, 1, 4, 4, 4).to(device)
        image[:, :, [0, 2]] *= torch.tensor([2.0, 3.0, 4.0, 5.0], device=device)
        image.transpose(2, 3)[0, 0, 1].add_(1)
        layer(image).square().sum().backward()
        assert layer.weight.grad.device == device
        return layer.weight.grad.cpu()

    with stand_in_device():
        on_device = gradient(DEVICE)
    assert on_device.equal(gradient(torch.device("cpu")))


@pytest.mark.parametrize(
    ("slip", "said"),
    [
        (lambda values: values + torch.ones(3), "same device"),
        (lambda values: torch.cat([values, torch.ones(3)]), "same device"),
        (lambda values: torch.ones(3)[values.long()], "same device"),
        (lambda values: values.numpy(), "Tensor.cpu"),
        (np.asarray, "Tensor.cpu"),
    ],
)
def test_it_refuses_what_cuda_refuses(slip, said):
    with stand_in_device(), pytest.raises((RuntimeError, TypeError), match=said):
        slip(torch.ones(3, device=DEVICE))


@pytest.mark.parametrize(
    ("call", "waits"),
    [
        (lambda values: values.sum().item(), True),
        (lambda values: bool(values.any()), True),
        (lambda values: values.tolist(), True),
        (lambda values: values.cpu(), True),
        (lambda values: values[values > 0], True),
        (lambda values: values[[0, 1]], True),
        (lambda values: values.unique(), True),
        (lambda values: torch.tensor([1.0], device=DEVICE), True),
        (lambda values: torch.ones(3).to(DEVICE), True),
        (lambda values: torch.ones(3).to(DEVICE, non_blocking=True), False),
        (lambda values: values * torch.tensor(2.0), False),
        (lambda values: values.where(values > 0, 0), False),
    ],
)
def test_it_notes_what_waits_for_a_gpu(call, waits):
    with stand_in_device() as device:
        call(torch.ones(3, device=DEVICE))
    assert bool(device.waits) == waits


def test_it_notes_float64():
    with stand_in_device() as device:
        torch.ones(3, device=DEVICE).double()
    assert len(device.float64) == 1
