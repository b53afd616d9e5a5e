"""Workloads as small OpenVINO models, built from its own operators."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from subpixel.bench.runtimes import load
from subpixel.catalog import Case

Node = object  # one of OpenVINO's, which are only handed back to it


class _Graph:
    """One method an operator, taking our arguments. Weights become constants, which it packs once."""

    def __init__(self) -> None:
        self.ops = load("openvino.opset13")
        self.parameters: list[Node] = []
        self.feed: list[ndarray] = []

    def fed(self, array: ndarray) -> Node:
        self.feed.append(np.ascontiguousarray(array))
        self.parameters.append(self.ops.parameter(array.shape, array.dtype))
        return self.parameters[-1]

    def deform_conv2d(
        self, input: ndarray, offset: ndarray, weight: ndarray, bias: ndarray, mask: ndarray, padding: int,
        stride: int = 1,
    ) -> Node:  # fmt: skip
        node = self.ops.deformable_convolution(
            self.fed(input),
            self.fed(offset),
            weight,
            strides=[stride] * 2,
            pads_begin=[padding] * 2,
            pads_end=[padding] * 2,
            dilations=[1, 1],
            mask=self.fed(mask),
            group=input.shape[1] // weight.shape[1],
            deformable_group=mask.shape[1] // weight[0, 0].size,
            bilinear_interpolation_pad=True,
        )
        return self.ops.add(node, bias.reshape(1, -1, 1, 1))

    def roi_align(
        self, input: ndarray, boxes: ndarray, output_size: tuple[int, int], **options: float
    ) -> Node:
        return self.ops.roi_align(
            self.fed(input),
            self.fed(boxes[:, 1:]),
            self.fed(boxes[:, 0].astype(np.int32)),
            *output_size,
            sampling_ratio=max(options["sampling_ratio"], 0),
            spatial_scale=options["spatial_scale"],
            mode="avg",
            aligned_mode="half_pixel_for_nn" if options["aligned"] else "asymmetric",
        )

    def resize(self, input: ndarray, sizes: tuple[int, int], mode: str, antialias: bool, like: str) -> Node:
        return self.interpolate(input, sizes, mode, antialias)

    def interpolate(self, input: ndarray, size: tuple[int, int], mode: str, antialias: bool) -> Node:
        mode = mode.removeprefix("bi")
        return self.ops.interpolate(
            self.fed(input),
            np.array(size),
            f"bi{mode}_pillow" if antialias else mode.replace("linear", "linear_onnx"),
            "sizes",
            coordinate_transformation_mode="asymmetric" if mode == "nearest" else "half_pixel",
            nearest_mode="floor",
            cube_coeff=-0.5 if antialias else -0.75,
            axes=np.array([2, 3]),
        )

    def conv_transpose2d(
        self, input: ndarray, weight: ndarray, stride: int, bias: ndarray | None = None, padding: int = 0,
        groups: int = 1,
    ) -> Node:  # fmt: skip
        operator = self.ops.convolution_backprop_data
        if groups > 1:
            operator, weight = self.ops.group_convolution_backprop_data, np.stack(np.split(weight, groups))
        pads = [padding] * 2
        node = operator(self.fed(input), weight, [stride] * 2, pads_begin=pads, pads_end=pads)
        return node if bias is None else self.ops.add(node, bias.reshape(1, -1, 1, 1))

    def grid_sample(self, input: ndarray, grid: ndarray, **options: object) -> Node:
        return self.ops.grid_sample(self.fed(input), self.fed(grid), {**options, "padding_mode": "zeros"})


def has(case: Case) -> bool:
    """Say whether OpenVINO can run this case: it has no volumes and no area mode."""
    is_known = hasattr(_Graph, case.operator) and case.options.get("mode") != "area"
    return is_known and case.arrays["input"].ndim == 4


def prepare(case: Case, threads: int) -> Callable[[], list[ndarray]]:
    """Compile a model for a case of NumPy arrays, and return a call that runs it without copying them."""
    openvino, graph = load("openvino"), _Graph()
    output = getattr(graph, case.operator)(**case.arrays, **case.options)
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # it would pin the calling thread, which every contestant shares
    }
    model = openvino.Core().compile_model(openvino.Model([output], graph.parameters), "CPU", settings)
    request = model.create_infer_request()
    return lambda: [request.infer(graph.feed, share_inputs=True, share_outputs=True)[0]]
