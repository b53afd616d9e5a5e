import importlib.util
import re
from pathlib import Path

import pytest
import torch
from support.peers import require


def load_example():
    spec = importlib.util.spec_from_file_location("unet", Path(__file__).parents[2] / "examples" / "unet.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def losses_of_steps(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for noisy, clean in batches:
        loss = torch.nn.functional.mse_loss(model(noisy), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("size", "batch_norm"), [((37, 29), True), ((22, 31), False)])
def test_steps_match_the_network_built_from_torch_and_torchvision(size, batch_norm, kernel_calls):
    example, plain = load_example(), load_example()
    plain.DeformConv2d = require("torchvision").ops.DeformConv2d
    plain.ConvTranspose2d = torch.nn.ConvTranspose2d
    ours, theirs = (module.UNet(3, 3, 4, batch_norm).double() for module in (example, plain))
    for stage in ours.encoder:
        torch.nn.init.normal_(stage.predictor.weight, std=0.2)
        torch.nn.init.normal_(stage.predictor.bias)
    theirs.load_state_dict(ours.state_dict())
    require("skimage")
    photo = example.photo("astronaut").double()
    crops = [photo[:, top : top + size[0], 200 : 200 + size[1]] for top in range(60, 240, 30)]
    batches = [(example.add_noise(clean), clean) for clean in torch.stack(crops).chunk(3)]

    expected = losses_of_steps(theirs, batches)
    assert not kernel_calls
    assert losses_of_steps(ours, batches) == pytest.approx(expected, rel=1e-9)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-8, atol=1e-10)
    assert kernel_calls["cpu.deform_conv2d.forward"] == 4 * len(batches)
    assert kernel_calls["cpu.deform_conv2d.backward"] == 4 * len(batches)


@pytest.mark.parametrize("size", [(1, 1), (7, 16), (17, 10), (33, 35)])
def test_the_result_has_the_size_of_any_input(size):
    model = load_example().UNet(in_channels=2, out_channels=5, width=4, batch_norm=False)
    assert model(torch.randn(1, 2, *size)).shape == (1, 5, *size)


def test_the_script_removes_noise_and_draws_it(tmp_path, capsys):
    require("skimage")
    picture = tmp_path / "result.png"
    load_example().main(["--steps", "45", "--output", str(picture)])
    before, after = map(float, re.findall(r"([\d.]+) dB", capsys.readouterr().out))
    assert after > before + 2
    assert require("PIL.Image").open(picture).size == (1200, 300)
