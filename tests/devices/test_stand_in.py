"""The stand-in refuses what a GPU would, and allows what it would."""

import io

import pytest
import torch

from tests.emulator.machine import second_device


def test_it_keeps_values_and_enforces_the_rules_on_mixing(device):
    host = torch.arange(3.0)
    there = host.to(device).requires_grad_()
    (there * torch.tensor(2.0))[torch.tensor([1, 2])].sum().backward()
    assert (there.grad.device.type, there.grad.cpu().tolist()) == (device, [0, 2, 2])
    assert host.is_cpu
    refused = [
        lambda: there + host,
        lambda: torch.stack([there[0], host[0]]),
        lambda: host[there.long()],
        lambda: torch.zeros(()).add_(there[0]),
        lambda: there.detach().numpy(),
        lambda: torch.rand(2, device=device, generator=torch.Generator()),
    ]
    for attempt in refused:
        with pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy|generator"):
            attempt()


def test_a_file_remembers_the_device(device):
    torch.save(torch.ones(2, device=device), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).device.type == device
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu").is_cpu


def test_apple_has_no_float64():
    with second_device("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(2, device="mps").double()
