"""Which backend runs a call."""

import concurrent.futures
import itertools

import pytest
import torch
from support.cases import BASIC, each
from support.evaluation import assert_close, evaluate, reference
from support.peers import needs, require

import subpixel as sp
from subpixel.core import cache, record

CASE = BASIC["deform_conv2d"]


@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize("operator", ["deform_conv2d", "roi_align", "deform_attention", "deform_aggregate"])
def test_the_cpu_kernels_are_the_default(operator, kind, kernel_calls):
    evaluate(BASIC[operator], kind)
    assert kernel_calls == {f"cpu.{operator}.forward": 1, f"cpu.{operator}.backward": 1}


def test_blocks_nest_and_end_even_on_an_error(kernel_calls):
    with pytest.raises(ZeroDivisionError), sp.backend("reference"):
        with sp.backend("cpu"):
            CASE.run()
        CASE.run()
        assert kernel_calls.total() == 1
        raise ZeroDivisionError
    CASE.run()
    assert kernel_calls.total() == 2


def test_a_block_does_not_reach_other_threads(kernel_calls):
    with sp.backend("reference"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(CASE.run).result()
    assert kernel_calls.total() == 1


def test_an_unknown_backend_is_refused_at_once():
    with pytest.raises(ValueError, match=r"cpu.*triton.*reference.*'cuda'"):
        sp.backend("cuda")


@each(BASIC)
def test_a_forced_backend_never_falls_back(case):
    with sp.backend("triton"), pytest.raises(RuntimeError, match="triton"):
        case.run()


@pytest.mark.parametrize("operator", ["deform_conv2d", "roi_align"])
def test_every_backward_pass_uses_the_backend_of_the_forward_pass(operator, torch_backend):
    case = BASIC[operator].to("torch", requires_grad=True)
    with sp.backend(torch_backend.name):
        output = case.run()
    with (
        torch_backend.running(operator),
        sp.backend("cpu" if torch_backend.name == "reference" else "reference"),
    ):
        (slope,) = torch.autograd.grad(output.square().sum(), case.arrays["input"], create_graph=True)
        slope.square().sum().backward()


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), ("2", TypeError)]
)
def test_a_bad_thread_count_is_refused(count, error, threads):
    with pytest.raises(error, match="n must be"):
        threads(count)


def test_pytorchs_thread_count_is_left_alone(threads):
    before = torch.get_num_threads()
    threads(before + 3)
    evaluate(CASE)
    assert torch.get_num_threads() == before


@pytest.fixture
def listing(monkeypatch):
    """Makes an operator's record list only some backends, and its other modules impossible to import."""

    def restrict(name, *backends):
        operator, module = record.OPERATORS[name], record._module

        def only_listed(package, name):
            assert package != operator.package or name in backends
            return module(package, name)

        monkeypatch.setitem(vars(operator), "backends", backends)
        monkeypatch.setattr(record, "_module", only_listed)
        cache.clear()

    return restrict


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["deform_aggregate", "resize"])
def test_an_operator_with_only_a_reference(name, listing, jax_in_float64):
    case, expected = BASIC[name], evaluate(BASIC[name])
    listing(name, "reference")
    for _ in range(4):  # the shortcut too
        assert_close(case.run(), expected["output"])
        assert_close(evaluate(case), expected)
    assert_close(evaluate(case, "jax"), expected)
    with torch.inference_mode():
        assert_close(case.to("torch").run(), expected["output"])
    with pytest.raises(RuntimeError, match=f"{name} has no CPU kernels"):
        evaluate(case, "numpy")
    for backend, kind in itertools.product(["cpu", "triton"], ["numpy", "torch", "jax"]):
        with sp.backend(backend), pytest.raises(RuntimeError, match=f"{backend}' has no .* of {name}"):
            case.to(kind).run()


def test_an_operator_without_a_reference(listing):
    expected = reference(CASE)
    listing("deform_conv2d", "cpu")
    assert_close(evaluate(CASE), expected)
    with sp.backend("reference"), pytest.raises(RuntimeError, match="has no implementation of deform_conv2d"):
        CASE.run()


@needs("torch", "2.9")
@pytest.mark.parametrize("backends", [("reference",), ("reference", "cpu")], ids="+".join)
def test_an_operator_without_a_translation_is_exported_as_its_reference(backends, listing):
    runtime, _ = require("onnxruntime"), require("onnxscript")

    class Model(torch.nn.Module):
        def forward(self, image):
            return sp.resize(image, (4, 5), mode="linear")

    image = torch.rand(1, 2, 3, 3)
    expected = Model()(image)
    listing("resize", *backends)
    model = torch.onnx.export(Model().eval(), (image,), dynamo=True, verbose=False).model_proto
    found = runtime.InferenceSession(model.SerializeToString()).run(None, {"image": image.numpy()})
    assert_close(found, [expected], 1e-6)
