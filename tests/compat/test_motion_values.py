"""The stand-ins for optical flow, stereo and StyleGAN2, each against a plain formulation."""

import importlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.modules import patched, with_gradients
from support.peers import require
from torch.testing import assert_close

pairs = itertools.product


def stand_in(name):
    with patched():
        return importlib.import_module(name)


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def close(found, expected):
    assert_close(list(found), list(expected), rtol=1e-4, atol=1e-4)


def read(image, x, y, padding="zeros"):
    """Sample (N, C, H, W) at positions in pixels."""
    grid = torch.stack([(2 * x + 1) / image.shape[3] - 1, (2 * y + 1) / image.shape[2] - 1], -1)
    return F.grid_sample(image, grid, padding_mode=padding, align_corners=False)


def products(a, b, dy, dx):
    """The dot product of each pixel of a with the shifted b, with a margin of 20 zeros."""
    a, b = F.pad(a, [20] * 4), F.pad(b, [20] * 4)
    return (a * b.roll((-dy, -dx), (2, 3))).sum(1)


def expected_and_gradient(result, tensors):
    """The result with its gradients, and the incoming gradient that ``with_gradients`` uses."""
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return with_gradients(result, tensors), weights


def test_raft(kernel_calls):
    module = stand_in("alt_cuda_corr")
    a, b, coords = random((2, 4, 5, 8), (2, 3, 6, 8), (2, 2, 4, 5, 2))
    coords = (coords * 3).detach()
    taps = [
        (read(b.permute(0, 3, 1, 2), at[..., 0] + dx, at[..., 1] + dy) * a.permute(0, 3, 1, 2)).sum(1)
        for at, dx, dy in pairs(coords.unbind(1), (-1, 0, 1), (-1, 0, 1))
    ]
    expected, grad = expected_and_gradient(torch.stack(taps, 1).view(2, 2, 9, 4, 5), [a, b])
    found = module.forward(a, b, coords, 1) + module.backward(a, b, coords, grad, 1)
    close(found, [*expected, coords * 0])
    assert found[0].is_contiguous() and kernel_calls["cpu.correlate.forward"]
    with pytest.raises(RuntimeError, match="coords"):
        module.forward(a, b, coords[:, 0], 1)


def test_raft_stereo():
    module = stand_in("corr_sampler")
    volume, coords = random((2, 3, 4, 7), (2, 2, 3, 4))
    coords = (coords * 4).detach()
    at = coords[:, :1] + torch.arange(-2.0, 3).view(5, 1, 1)
    tents = (1 - (at[..., None] - torch.arange(7)).abs()).relu()
    expected, grad = expected_and_gradient((tents * volume[:, None]).sum(-1), [volume])
    close(module.forward(volume, coords, 2) + module.backward(volume, coords, grad, 2), expected)


@pytest.mark.parametrize("is_regular", [False, True])
def test_roma(is_regular, kernel_calls):
    local_corr = stand_in("local_corr").local_corr
    a, b, warp = random((2, 5, 8), (2, 6, 7, 8), (2, 5, 9, 2))
    window = torch.tensor([[2 * x / 7, 2 * y / 6] for y, x in pairs((-1, 0, 1), repeat=2)])
    warp = (warp[:, :, :1] + window if is_regular else warp).detach()
    samples = F.grid_sample(b.permute(0, 3, 1, 2), warp, align_corners=False)
    found = local_corr(a, b, warp, mode="bilinear", normalized_coords=True)
    assert kernel_calls["cpu.correlate.forward"] == (1 if is_regular else 9)
    close(*(with_gradients(y, [a]) for y in (found, torch.einsum("ncqt,nqc->nqt", samples, a))))
    at = warp.abs() * 3 % 6
    picked = b[torch.arange(2)[:, None, None], at[..., 1].long(), at[..., 0].long()]
    close([local_corr(a, b, at)], [(picked * a[:, :, None]).sum(-1)])


def sampled(a, b, kernel, patch, padding, dilation, step, stride):
    shifts = [[(p - (n - 1) // 2) * s for p in range(n)] for n, s in zip(patch, step, strict=True)]
    maps = torch.stack([products(a, b, *shift) for shift in pairs(*shifts)], 1)[..., 20:-20, 20:-20]
    sums = F.conv2d(maps.flatten(0, 1)[:, None], torch.ones(1, 1, *kernel), None, stride, padding, dilation)
    return sums.view(len(a), *patch, *sums.shape[2:])


@pytest.mark.parametrize(
    "options",
    [
        ((1, 1), (3, 3), (0, 0), (1, 1), (1, 1), (1, 1)),
        ((1, 1), (1, 5), (1, 2), (1, 1), (1, 2), (2, 3)),
        ((3, 2), (4, 3), (2, 0), (2, 1), (2, 1), (1, 2)),
    ],
)
def test_spatial_correlation_sampler(options):
    package, backend = map(stand_in, ("spatial_correlation_sampler", "spatial_correlation_sampler_backend"))
    a, b = random((2, 8, 6, 7), (2, 8, 6, 7))
    expected, grad = expected_and_gradient(sampled(a, b, *options), [a, b])
    numbers, names = sum(options, ()), "kernel_size patch_size padding dilation dilation_patch stride"
    close([backend.forward(a, b, *numbers), *backend.backward(a, b, grad, *numbers)], expected)
    named = dict(zip(names.split(), options, strict=True))
    close(with_gradients(package.SpatialCorrelationSampler(**named)(a, b), [a, b]), expected)
    close([package.spatial_correlation_sample(a, b, **named)], expected[:1])


def test_mmcv(mmcv_ops):
    a, b = random((2, 8, 6, 7), (2, 8, 6, 7))
    found = mmcv_ops.Correlation(3, max_displacement=1, stride=2, padding=1, dilation_patch=2)(a, b)
    expected = sampled(a, b, (3, 3), (3, 3), (1, 1), (1, 1), (2, 2), (2, 2))
    close(*(with_gradients(y, [a, b]) for y in (found, expected)))


@pytest.mark.parametrize("numbers", [(2, 1, 2, 1, 1), (4, 1, 5, 2, 2), (3, 3, 2, 2, 1)])
def test_flownet2_correlation(numbers):
    module, (pad, kernel, reach, stride, step) = stand_in("correlation_cuda"), numbers
    a, b = random((2, 8, 6, 7), (2, 8, 6, 7))
    shifts = [step * n for n in range(-(reach // step), reach // step + 1)]
    maps = torch.stack([products(a, b, *shift) for shift in pairs(shifts, shifts)], 1)
    means, first = F.avg_pool2d(maps, kernel, 1, kernel // 2) / 8, 20 + reach - pad
    height, width = (math.ceil((n + 2 * pad - 2 * reach - kernel + 1) / stride) for n in (6, 7))
    means = means[..., first::stride, first::stride][..., :height, :width]
    (expected, grad), found = expected_and_gradient(means, [a, b]), [a.new() for _ in range(3)]
    module.forward(a, b, a.new(), a.new(), found[0], *numbers, 1)
    module.backward(a, b, a.new(), a.new(), grad, *found[1:], *numbers, 1)
    close(found, expected)


def test_flownet2_warp_and_norm():
    resample, norm = stand_in("resample2d_cuda"), stand_in("channelnorm_cuda")
    image, flow = random((2, 3, 4, 5), (2, 2, 4, 5))
    x, y = flow[:, 0] + torch.arange(5), flow[:, 1] + torch.arange(4)[:, None]
    expected, grad = expected_and_gradient(read(image, x, y, "border"), [image, flow])
    found = [torch.zeros_like(each) for each in expected]
    resample.forward(image, flow, found[0], 1, True)
    resample.backward(image, flow, grad, *found[1:], 1, True)
    close(found, expected)
    resample.forward(image, flow, found[0], 1, False)
    close(found[:1], [read(image, x.round(), y.round(), "border")])

    expected, grad = expected_and_gradient(image.norm(dim=1, keepdim=True), [image])
    found = [torch.zeros_like(each) for each in expected]
    norm.forward(image, found[0], 2)
    norm.backward(image, found[0], grad, found[1], 2)
    close(found, expected)


def test_forward_warp():
    module = stand_in("forward_warp_cuda")
    image, flow = random((1, 2, 4, 5), (1, 4, 5, 2))
    flow.data[0, :, 0] = torch.tensor([[-0.5, 0], [0.5, 0], [4, 0], [math.nan, 0]])
    summed, nearest, picked = (torch.zeros(1, 2, 4, 5) for _ in range(3))
    grad = torch.randn(image.shape, generator=torch.Generator().manual_seed(1))
    for i, j in pairs(range(4), range(5)):
        x, y = j + flow[0, i, j, 0], i + flow[0, i, j, 1]
        if 0 <= x < 4 and 0 <= y < 3:
            weights = (1 - (y - torch.arange(4)[:, None]).abs()).relu() * (
                1 - (x - torch.arange(5)).abs()
            ).relu()
            summed = summed + image[..., i, j, None, None] * weights
        if -0.5 < x < 4.5 and -0.5 < y < 3.5:
            target = ..., int(y + 0.5), int(x + 0.5)
            nearest[target], picked[..., i, j] = image[..., i, j], grad[target]
    found = [module.forward(image, flow, 0), *module.backward(grad, image, flow, 0)]
    expected = with_gradients(summed, [image, flow])
    found[2][0, 1, 0, 1] = expected[2][0, 1, 0, 1] = 0  # on a whole pixel, where the slope has two sides
    close(found, expected)
    close(
        [module.forward(image, flow, 1), *module.backward(grad, image, flow, 1)],
        [nearest, picked, 0 * found[2]],
    )


@pytest.mark.parametrize(
    "numbers", [(2, 2, 1, 1, 2, 1, 1, 0), (1, 1, 2, 1, 1, 1, 2, 2), (3, 1, 2, 2, -2, 5, 4, -1)]
)
def test_upfirdn2d(numbers, kernel_calls):
    (up_x, up_y, down_x, down_y, *pads), (x, kernel) = numbers, random((3, 5, 6, 1), (3, 4))
    spread = torch.zeros(3, 1, 5 * up_y, 6 * up_x)
    spread[:, 0, ::up_y, ::up_x] = x[..., 0]
    expected = F.conv2d(F.pad(spread, pads), kernel.flip(0, 1)[None, None], stride=(down_y, down_x))
    found = stand_in("upfirdn2d_ext").upfirdn2d(x, kernel, *numbers)
    close(*(with_gradients(y, [x]) for y in (found, expected[:, 0, ..., None])))
    assert found.is_contiguous() and any("conv_transpose" in name for name in kernel_calls)


def test_fused_bias_act():
    activate, none = stand_in("fused_act_ext").fused_bias_act, torch.empty(0)
    x, bias = random((2, 3, 4), (3,))
    total = x + bias[:, None]
    expected, grad = expected_and_gradient(1.5 * torch.maximum(total, 0.1 * total), [x])
    result = activate(x, bias, none, 3, 0, 0.1, 1.5)
    close([result, activate(grad, none, result, 3, 1, 0.1, 1.5)], expected)
    close([activate(x, bias, none, 1, 0, 0.1, 2), activate(x, none, x, 3, 2, 0.1, 2)], [2 * total, 0 * x])
    with pytest.raises(RuntimeError, match="bias"):
        activate(x, bias[:2], none, 3, 0, 0.1, 1)


def test_the_old_deformable_convolution():
    convolve, module = require("torchvision.ops").deform_conv2d, stand_in("deform_conv_cuda")
    x, offset, weight, mask, bias = random((2, 4, 5, 6), (2, 12, 4, 4), (3, 4, 2, 3), (2, 6, 4, 4), (3,))
    none, window = torch.empty(0), (1, 1, 0, 0, 1, 1, 1, 1)
    expected, grad = expected_and_gradient(convolve(x, offset, weight), [x, offset, weight])
    found = [torch.zeros_like(each) for each in expected]
    module.deform_conv_forward_cuda(x, weight, offset, found[0], none, none, 3, 2, *window, 2)
    module.deform_conv_backward_input_cuda(x, offset, grad, *found[1:3], weight, none, 3, 2, *window, 2)
    module.deform_conv_backward_parameters_cuda(x, offset, grad, found[3], none, none, 3, 2, *window, 1, 2)
    close(found, expected)
    expected = with_gradients(convolve(x, offset, weight, bias, mask=mask), [x, weight, bias, offset, mask])
    found, tensors = [torch.zeros_like(each) for each in expected], (x, weight, bias, none, offset, mask)
    module.modulated_deform_conv_cuda_forward(*tensors, found[0], none, 2, 3, *window, True)
    module.modulated_deform_conv_cuda_backward(*tensors, none, *found[1:], grad, 2, 3, *window, True)
    close(found, expected)
