"""``explain`` reports what really ran."""

import numpy as np
import pytest
import torch
from support.peers import require

import subpixel as sp
from subpixel.catalog import OPERATORS
from subpixel.core import cache
from subpixel.ops.conv_transpose import host


@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize("name", OPERATORS)
def test_it_names_every_kernel_that_a_repeated_call_launches(name, kind, monkeypatch):
    case, launched = OPERATORS[name].samples[0].to(kind, "float32"), []
    for _ in range(3):
        case.run()
    text = sp.explain(case.function, **case.arrays, **case.options)
    # Launches that need one thread would otherwise run in one native call.
    monkeypatch.setattr("subpixel.cpu.program._is_alone", lambda step: False)
    monkeypatch.setattr("subpixel.cpu.work.start", lambda launch, *_: launched.append(launch.name))
    cache.clear()
    for _ in range(3):
        launched.clear()
        case.run()
    assert "goes to the CPU kernels" in text
    assert launched and [line.split()[1] for line in text.splitlines() if " launch " in line] == launched


def test_it_follows_a_backward_pass_and_jax():
    image = torch.ones(1, 2, 4, 4, requires_grad=True)
    assert "The backward pass of resize" in sp.explain(lambda: sp.interpolate(image, 6).sum().backward())
    for _ in range(2):
        text = sp.explain(sp.interpolate, require("jax").numpy.ones((1, 2, 4, 4)), size=6)
        assert "on JAX arrays (cpu) goes to the CPU kernels" in text and "launch ops.resize" in text


def test_it_says_why_a_backend_or_a_strategy_declined():
    text = sp.explain(sp.resize, np.full((1, 1, 2, 2), "a", object), (4, 4))
    assert "goes to the reference" in text and "'cpu' cannot copy Python objects" in text
    with sp.backend("reference"):
        assert "since the backend is 'reference'" in sp.explain(sp.resize, np.ones((1, 1, 2, 2)), (4, 4))
    image, weight = torch.ones(1, 24, 24, 64).movedim(3, 1), torch.ones(64, 64, 2, 2)
    assert (
        "slower at this call" in sp.explain(sp.conv_transpose2d, image, weight)
    ) == host.has_quick_kernels()
    text = sp.explain(sp.conv_transpose2d, image.numpy(), weight.numpy())
    assert "depthwise declines, since a group has more than one channel" in text


def test_other_calls_and_errors():
    assert sp.explain(len, "text") == "The call ran no operator of subpixel."
    with pytest.raises(TypeError, match="function must be callable"):
        sp.explain("resize")
    with pytest.raises(ValueError, match="mode"):
        sp.explain(sp.resize, np.ones((1, 1, 2, 2)), (4, 4), mode="bilnear")
