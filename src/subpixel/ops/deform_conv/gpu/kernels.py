"""The kernels of deformable convolution. Sampled tiles go straight into matrix products.

Channels come in *runs* that share a weight group and an offset group. The weight is packed as
(taps, runs, run, a group's outputs) and the incoming gradient as an image with one run a group.
"""

from typing import NamedTuple

import triton.language as tl

from subpixel.gpu.launch import device_function, kernel, plain
from subpixel.gpu.sampling import (
    Rows,
    add_dots,
    locate,
    no_dots,
    plain_slopes,
    plain_taps,
    store_slopes,
    tile_rows,
    whole_image,
)
from subpixel.gpu.scatter import Sink, scatter
from subpixel.gpu.taps import Slopes, Taps, Window
from subpixel.gpu.tiles import Layout, blend, gather, product, rounded, store_tile


class Channels(NamedTuple):
    groups: int
    outputs: int  # of one group
    runs: int
    group_runs: int
    offset_runs: int  # the runs of an offset group
    run_length: int  # padded; in vectors on the host, so that the compiler sees what divides it
    output_length: int  # alike


class Shares(NamedTuple):
    number: int
    tiles: int  # of the whole batch


@kernel
def forward(
    first: tl.int64,
    out: tl.tensor,
    layout: Layout,
    image: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    biased: tl.int1,
    taps: Taps,
    channels: Channels,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    taps, channels = plain_taps(taps), _plain_channels(channels, image)
    program = first + tl.program_id(0).to(tl.int64)
    blocks = (channels.outputs + (TILE[2] - 1)) // TILE[2]
    output = program % blocks * TILE[2] + tl.arange(0, TILE[2])[None, :]
    group = program // blocks % channels.groups
    rows = tile_rows(taps, program // blocks // channels.groups, TILE[0])
    plane, pitch = whole_image(taps, 1.0), channels.runs.to(tl.int64) * channels.run_length

    total = tl.full((TILE[0], TILE[2]), 0, bias.dtype.element_ty)
    for step in range(taps.window.taps * channels.group_runs):
        tap = tl.cast(step // channels.group_runs, tl.int64)
        run = group * channels.group_runs + step % channels.group_runs
        corners = locate(taps, plane, rows, run // channels.offset_runs, tap, pitch).corners
        for start in range(0, channels.run_length, TILE[1]):
            lane = start + tl.arange(0, TILE[1])
            channel, lanes = run * channels.run_length + lane, lane < channels.run_length
            samples = blend(corners, gather(image, corners, channel[None, :], lanes[None, :]))
            address = (tap * pitch + channel[:, None]) * channels.output_length + output
            weights = tl.load(weight + address, lanes[:, None] & (output < channels.output_length), 0.0)
            total = product(rounded(samples, weights.dtype), weights, total, PRECISION)

    channel, lanes = group * channels.outputs + output, output < channels.outputs
    total += tl.load(bias + channel, lanes & biased, 0.0)
    store_tile(out, layout, rows.image, rows.pixel, channel, total, rows.live & lanes)


@kernel
def backward(
    first: tl.int64,
    grad: tl.tensor,
    image: tl.tensor,
    weight: tl.tensor,
    sink: Sink,
    slopes: Slopes,
    taps: Taps,
    channels: Channels,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The gradients of the image, the offsets and the mask."""
    taps, slopes, channels = plain_taps(taps), plain_slopes(slopes), _plain_channels(channels, image)
    window = taps.window
    program = first + tl.program_id(0).to(tl.int64)
    tap, group = program % window.taps, program // window.taps % window.groups
    rows = tile_rows(taps, program // window.taps // window.groups, TILE[0])
    pitch = channels.runs.to(tl.int64) * channels.run_length
    sample = locate(taps, whole_image(taps, 1.0), rows, group, tap, pitch)
    sloped = (slopes.offset.present | slopes.mask.present) & ~sink.second_pass

    dots = no_dots(sample)
    blocks = (channels.run_length + (TILE[1] - 1)) // TILE[1]
    for step in range(channels.offset_runs * blocks):
        run = group * channels.offset_runs + step // blocks
        lane = step % blocks * TILE[1] + tl.arange(0, TILE[1])[None, :]
        channel, lanes = run * channels.run_length + lane, lane < channels.run_length
        grad_rows = _grad_rows(grad, window, channels, rows, run)
        d_samples = tl.full((TILE[0], TILE[1]), 0, sample.value.dtype)
        for start in range(0, channels.output_length, TILE[2] // 2):
            output = (start + tl.arange(0, TILE[2] // 2)).to(tl.int64)
            outputs = output < channels.output_length
            grads = tl.load(grad_rows + output[None, :], rows.live & outputs[None, :], 0.0)
            address = (tap * pitch + channel) * channels.output_length + output[:, None]
            weights = tl.load(weight + address, lanes & outputs[:, None], 0.0)
            d_samples = product(grads, weights, d_samples, PRECISION)
        if sloped:
            dots = add_dots(dots, gather(image, sample.corners, channel, lanes), d_samples)
        if sink.wanted:
            scatter(sink, sample.corners, channel, lanes, d_samples)
    if sloped:
        store_slopes(slopes, window, sample, dots, rows, group, tap)


@kernel
def backward_weight(
    first: tl.int64,
    partial: tl.tensor,
    grad: tl.tensor,
    image: tl.tensor,
    taps: Taps,
    channels: Channels,
    shares: Shares,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Fill ``partial`` with the packed weight's gradient for each share of the pixels."""
    taps, channels, shares = plain_taps(taps), _plain_channels(channels, image), Shares(*plain(shares))
    window = taps.window
    program = first + tl.program_id(0).to(tl.int64)
    blocks = (channels.output_length + (TILE[2] - 1)) // TILE[2]
    output, program = program % blocks * TILE[2] + tl.arange(0, TILE[2]), program // blocks
    blocks = (channels.run_length + (TILE[1] - 1)) // TILE[1]
    lane, program = program % blocks * TILE[1] + tl.arange(0, TILE[1])[None, :], program // blocks
    run, program = program % channels.runs, program // channels.runs
    tap, share = program % window.taps, program // window.taps
    channel, lanes = run * channels.run_length + lane, lane < channels.run_length
    outputs = output < channels.output_length
    plane, pitch = whole_image(taps, 1.0), channels.runs.to(tl.int64) * channels.run_length

    total = tl.full((TILE[2], TILE[1]), 0, partial.dtype.element_ty)
    for tile in range(share * shares.tiles // shares.number, (share + 1) * shares.tiles // shares.number):
        rows = tile_rows(taps, tl.cast(tile, tl.int64), TILE[0])
        corners = locate(taps, plane, rows, run // channels.offset_runs, tap, pitch).corners
        samples = blend(corners, gather(image, corners, channel, lanes))
        grad_rows = _grad_rows(grad, window, channels, rows, run)
        grads = tl.load(grad_rows + output[None, :], rows.live & outputs[None, :], 0.0)
        total = product(tl.trans(grads), rounded(samples, grads.dtype), total, PRECISION)

    address = ((share * window.taps + tap) * pitch + channel) * channels.output_length + output[:, None]
    tl.store(partial + address, total, lanes & outputs[:, None])


@device_function
def _plain_channels(channels: Channels, image: tl.tensor) -> Channels:
    vector: tl.constexpr = 128 // image.dtype.element_ty.primitive_bitwidth
    groups, outputs, runs, group_runs, offset_runs, run_length, output_length = plain(channels)
    return Channels(
        groups, outputs, runs, group_runs, offset_runs, run_length * vector, output_length * vector
    )


@device_function
def _grad_rows(grad: tl.tensor, window: Window, channels: Channels, rows: Rows, run: tl.tensor) -> tl.tensor:
    """Where each row's gradient begins, for the weight group of ``run``."""
    pixel = rows.image * window.pixels + rows.pixel
    return grad + (pixel * channels.groups + run // channels.group_runs) * channels.output_length
