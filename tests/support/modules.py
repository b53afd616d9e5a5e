"""Helpers for tests that compare two PyTorch models."""

import contextlib

import torch

import subpixel


@contextlib.contextmanager
def patched(**options):
    subpixel.patch(**options)
    try:
        yield
    finally:
        subpixel.unpatch()


def randomise(module, *name_parts, std=0.3):
    """Add noise to the parameters with one of these parts in their name, or to all: predictors start at 0."""
    with torch.no_grad():
        chosen = [
            p
            for name, p in module.named_parameters()
            if not name_parts or any(part in name for part in name_parts)
        ]
        assert chosen
        for parameter in chosen:
            parameter.add_(torch.randn_like(parameter) * std)
    return module


def with_gradients(result, tensors):
    """``result``, then its gradients under a fixed random weighting."""
    weights = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(1))
    return [result, *torch.autograd.grad(result, list(tensors), weights)]


def assert_same_gradients(actual, expected, tolerance):
    """Two dicts of gradients agree, each to within ``tolerance`` of its norm."""
    assert actual.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        # Some gradients are zero in exact arithmetic, such as an attention key's bias.
        assert (actual[name] - gradient).norm() <= tolerance * (gradient.norm() + 1e-6 * largest), name


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
