"""Which backend runs a call."""

import concurrent.futures

import pytest
import torch
from support.cases import BASIC, each
from support.evaluation import evaluate

import subpixel as sp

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
