"""check_consistency passes sound functions, and catches what one dtype, layout or backend gets wrong."""

import pytest
import torch
from support.faults import product, product_with
from support.peers import older

import subpixel as sp
from subpixel import settings
from subpixel.catalog import OPERATORS
from subpixel.testing import ConsistencyReport, check_consistency, consistency

CPU = {"devices": ["cpu"]}
PLAIN = {"devices": ["cpu"], "backends": ["auto"], "layouts": ["contiguous"]}


def operands():
    return torch.randn(2, 3, 4, 5), torch.randn(2, 3, 4, 5)


def running_sum(x):
    total = torch.zeros_like(x[0])
    for row in x:
        total = total + row
    return total


def test_the_report_prints_as_a_table_of_every_variant():
    report = check_consistency(product, operands(), **CPU)
    assert isinstance(report, ConsistencyReport)
    assert len({row[:4] for row in report.rows}) == 4 * 3 * 3
    header, *lines = str(report).splitlines()
    assert header.split()[:4] == ["dtype", "device", "backend", "layout"]
    assert [line.split()[-1] for line in lines] == ["ok"] * 36
    for row in report.rows:
        assert row.output_error <= torch.finfo(row.dtype).eps / 2
        assert row.output_error > 0 or row.dtype == torch.float64


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_a_long_sum_kept_in_float16(draw):
    x = draw(2000, 8)
    check_consistency(lambda x: x.sum(0), x, **PLAIN)
    check_consistency(running_sum, x, dtypes=["float32"], **PLAIN)
    with pytest.raises(
        AssertionError, match=r"In float16 .* output \(derivative order 0\).* output\[\d\].*tolerance"
    ):
        check_consistency(running_sum, x, dtypes=[torch.float16], **PLAIN)


def test_a_long_sum_kept_in_float16_by_the_backward_pass():
    def repeated(x):
        return torch.stack([x * 1 for _ in range(2000)])

    with pytest.raises(AssertionError, match=r"gradient of x \(derivative order 1\)"):
        check_consistency(repeated, torch.randn(8), dtypes=["float16"], **PLAIN)


@pytest.mark.parametrize("scale", [1e-2, 1.0, 100.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_gradient_one_percent_off_in_one_dtype(dtype, scale):
    faulty = product_with(lambda ctx, g, x, y: (2 * g * x * y * (1.01 if g.dtype == dtype else 1), g * x * x))
    x, y = operands()
    check_consistency(product, (x, y * scale), **PLAIN)
    with pytest.raises(
        AssertionError, match=rf"(?s)In {str(dtype)[6:]} .*gradient of x\[.*1 of 4 variants.*FAILED"
    ):
        check_consistency(faulty, (x, y * scale), **PLAIN)


@pytest.mark.parametrize("layout", ["channels_last", "strided"])
def test_a_kernel_that_assumes_contiguous_memory(layout):
    def careless(x):
        return x.as_strided(x.shape, x.contiguous().stride())

    check_consistency(careless, operands()[0], **PLAIN)
    with pytest.raises(AssertionError, match=layout):
        check_consistency(careless, operands()[0], layouts=[layout], **CPU)


def test_a_backward_pass_that_assumes_a_contiguous_incoming_gradient():
    def backward(ctx, g, x, y):
        return 2 * g.as_strided(g.shape, g.contiguous().stride()) * x * y, g * x * x

    with pytest.raises(AssertionError, match=r"channels_last\), the gradient of x"):
        check_consistency(product_with(backward), operands(), **CPU)


def test_a_backend_that_differs_from_the_reference():
    with pytest.raises(AssertionError, match=r"(?s)backend cpu.*12 of 36"):
        check_consistency(lambda x: x * (2 if settings.choice.backend == "cpu" else 1), torch.randn(4), **CPU)


def test_each_backend_really_runs(kernel_calls):
    case = OPERATORS["roi_align"].samples[0].to("torch", requires_grad=True)
    arguments = {**case.arrays, **case.options}
    check_consistency(sp.roi_align, arguments, dtypes="float32", backends="reference", **CPU)
    assert not kernel_calls
    check_consistency(sp.roi_align, arguments, dtypes="float32", backends="cpu", **CPU)
    assert kernel_calls == {"cpu.roi_align.forward": 3, "cpu.roi_align.backward": 3}


def test_tolerances_are_overridden_for_one_dtype():
    x, narrow = torch.rand(1000, 2), {"dtypes": ["float16", "bfloat16"], **PLAIN}
    with pytest.raises(AssertionError, match=r"(?s)In bfloat16.*1 of 2"):
        check_consistency(running_sum, x, rtol={torch.float16: 0.1}, **narrow)
    check_consistency(running_sum, x, rtol={"float16": 0.1}, atol={"bfloat16": 500}, **narrow)
    with pytest.raises(AssertionError, match="atol 0, rtol 0"):
        check_consistency(torch.exp, x, atol=0, rtol=0, **narrow)


def test_a_module_is_cast_without_being_changed():
    layer = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.BatchNorm2d(2))
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    check_consistency(
        layer, operands()[0], dtypes=["float64", "float32"], **CPU
    )  # the bias gradient is all noise
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_overflow_and_nan_must_match_the_truth():
    check_consistency(torch.exp, torch.tensor([1.0, 20.0, torch.nan]), **PLAIN)
    with pytest.raises(AssertionError, match="float16 gives inf"):
        check_consistency(lambda x: x * 1024 / 1024, torch.tensor([1.0, 100.0]), **PLAIN)


def test_integer_results_must_be_equal():
    check_consistency(lambda x: (x * 2, x.argmax()), torch.randn(5), **PLAIN)
    with pytest.raises(AssertionError, match=r"output\[1\]"):
        check_consistency(lambda x: (x, torch.tensor(10_000 + x.element_size())), torch.randn(5), **PLAIN)


def test_an_exception_or_another_shape_fails_its_variant():
    def picky(x):
        if x.dtype == torch.bfloat16:
            raise RuntimeError("not implemented for BFloat16")
        return x

    with pytest.raises(AssertionError, match=r"(?s)In bfloat16 .* raised .*not implemented.*1 of 4"):
        check_consistency(picky, torch.randn(8), **PLAIN)
    with pytest.raises(AssertionError, match=r"shape \(8,\)"):
        check_consistency(lambda x: x[: x.element_size()], torch.randn(8), **PLAIN)


def test_a_device_without_float64_skips_that_dtype(monkeypatch):
    monkeypatch.setattr(consistency, "has_float64", lambda device: False)
    report = check_consistency(product, operands(), **PLAIN)
    assert [row.dtype for row in report.rows] == [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize(
    "arguments",
    [
        {"dtypes": [torch.int32]},
        {"dtypes": []},
        {"devices": ["gpu"]},
        {"backends": ["cuda"]},
        {"layouts": ["NWHC"]},
        {"atol": {"half": 1}},
        {"rtol": -1},
    ],
    ids=str,
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        check_consistency(torch.sin, torch.ones(2), **arguments)


def test_the_older_precision_switches_are_turned_off_and_come_back():
    def switches():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark

    def function(x):
        assert switches() == ("highest", True) and not torch.backends.cuda.matmul.allow_tf32
        assert not (older("torch", "2.9") and torch.backends.cudnn.allow_tf32)
        return x * x

    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    try:
        check_consistency(function, torch.ones(2), dtypes="float32", backends="auto", layouts="contiguous")
        assert switches() == ("high", True) and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.benchmark = False
        if not older("torch", "2.9"):
            torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
