"""A hand-differentiated function, x²·y, in which tests plant faults."""

import torch


def _right(ctx, g, x, y):
    return 2 * g * x * y, g * x * x


def product_with(backward=_right, jvp=None, materialize=True):
    """x²·y, with ``backward(ctx, grad, x, y)`` and ``jvp(x, y, dx, dy)`` as its rules."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.set_materialize_grads(materialize)
            ctx.save_for_backward(x, y)
            ctx.save_for_forward(x, y)
            return (x.double() ** 2 * y).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx, grad, *ctx.saved_tensors)

    if jvp:
        Product.jvp = staticmethod(lambda ctx, dx, dy: jvp(*ctx.saved_tensors, dx, dy))
    return lambda x, y: Product.apply(x, y)


product = product_with()
