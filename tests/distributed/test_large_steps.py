"""A large row-sparse step of SGD runs on a kernel of ours. Nobody may be able to tell."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from support.peers import older
from torch.optim import SGD
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from subpixel.distributed import KVStore, sgd
from subpixel.sparse import row_sparse

SHAPE = (600, 512)
IDS = torch.arange(40, 40 + sgd.MIN_ELEMENTS // SHAPE[1])


@pytest.fixture
def kernel():
    with mock.patch.object(sgd, "add_rows", wraps=sgd.add_rows) as spy:
        yield spy


def whole_numbers(*shape):
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(0)).float()


def gradient():
    return row_sparse(IDS, whole_numbers(len(IDS), SHAPE[1]) + 1, SHAPE)


def by_store(make):
    store = KVStore()
    store.init("w", whole_numbers(*SHAPE))
    store.set_optimizer(make)
    store.push("w", gradient())
    return store.pull("w")


def by_pytorch(make):
    parameter = torch.nn.Parameter(whole_numbers(*SHAPE))
    optimizer, parameter.grad = make([parameter]), gradient()
    with torch.no_grad():
        optimizer.step()
    return parameter.detach()


def around(step, look):
    return lambda *args: (look(), step(*args), look())


# Each has `look` called at some point of a step, until the context that it returns is left.
OBSERVERS = {
    "pre-hook": lambda optimizer, look: optimizer.register_step_pre_hook(look),
    "post-hook": lambda optimizer, look: optimizer.register_step_post_hook(look),
    "global pre-hook": lambda optimizer, look: register_optimizer_step_pre_hook(look),
    "global post-hook": lambda optimizer, look: register_optimizer_step_post_hook(look),
    "wrapped": lambda optimizer, look: mock.patch.object(optimizer, "step", around(optimizer.step, look)),
    "patched": lambda optimizer, look: mock.patch.object(SGD, "step", around(SGD.step, look)),
}


@pytest.mark.parametrize("name", OBSERVERS)
def test_an_observer_sees_and_changes_what_it_would_in_pytorch(name, kernel):
    def observed(run):
        seen = []

        def make(parameters):
            (parameter,), optimizer = parameters, SGD(parameters, lr=0.5)
            version = parameter._version

            def look(*_):
                seen.append((parameter.clone(), parameter.grad.to_dense(), parameter._version - version))
                seen.append(parameter.grad)  # kept beyond the step
                parameter.clamp_(-7, 7)
                parameter.grad.mul_(2)

            stack.enter_context(OBSERVERS[name](optimizer, look))
            return optimizer

        with contextlib.ExitStack() as stack:
            return run(make), seen

    torch.testing.assert_close(observed(by_store), observed(by_pytorch), rtol=0, atol=0)
    assert kernel.call_count == 1


RATE = torch.tensor(0.25 if older("torch", "2.9") else [0.25])  # the SGD of 2.4 takes no axis here


@pytest.mark.parametrize(
    "options",
    [{"lr": 0}, {"lr": RATE}, {"maximize": True}, {"foreach": True}, {"dampening": 0.5}],
    ids=str,
)
def test_options_mean_what_they_do_in_pytorch(options):
    def make(parameters):
        return SGD([{"params": []}, {"params": parameters, "lr": 2, **options}])

    assert torch.equal(by_store(make), by_pytorch(make))


@pytest.mark.parametrize("run", [by_store, by_pytorch])
@pytest.mark.parametrize(
    ("options", "message"), [({"differentiable": True}, "leaf Variable"), ({"lr": 1e39}, "overflow")]
)
def test_what_pytorch_refuses_is_refused(run, options, message):
    with pytest.raises(RuntimeError, match=message):
        run(lambda parameters: SGD(parameters, **options))


def test_the_rows_are_fetched_only_once():
    table, out = whole_numbers(*SHAPE), torch.empty(len(IDS), SHAPE[1])
    table.grad = gradient()
    optimizer = SGD([table], lr=2)
    with mock.patch.object(torch, "index_select") as fetch, torch.no_grad():
        sgd.step_rows(optimizer, table, IDS, out)
    assert torch.equal(out, by_pytorch(lambda p: SGD(p, lr=2))[IDS]) and not fetch.called


def test_a_hook_may_replace_the_gradient_by_other_rows():
    def make(parameters):
        optimizer, other = SGD(parameters, lr=2), row_sparse(range(600), torch.ones(SHAPE), SHAPE)
        optimizer.register_step_pre_hook(lambda *_: setattr(parameters[0], "grad", other))
        return optimizer

    assert torch.equal(by_store(make), whole_numbers(*SHAPE) - 2)


def test_a_step_that_is_patched_away_changes_nothing():
    with mock.patch.object(SGD, "step"):
        assert torch.equal(by_store(SGD), whole_numbers(*SHAPE))


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_the_update(base):
    names = []

    def record(self, func, types, args=(), kwargs=None):
        names.append(func.__name__.split(".")[0])
        return func(*args, **(kwargs or {}))

    method = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    with type("Recorder", (base,), {method: record})():
        by_store(SGD)
    assert "add_" in names


def test_the_profiler_sees_the_update():
    with torch.autograd.profiler.profile() as profile:
        by_store(SGD)
    (step,) = (event for event in profile.function_events if event.name.startswith("Optimizer.step"))
    assert "aten::add_" in [event.name for event in step.cpu_children]


def test_the_parameter_and_its_gradient_stay_resizable(kernel):
    kept = []

    def make(parameters):
        optimizer, (parameter,) = SGD(parameters), parameters
        optimizer.register_step_post_hook(
            lambda *_: kept.extend([parameter, parameter.grad.indices(), parameter.grad.values()])
        )
        return optimizer

    by_store(make)
    assert [tensor.untyped_storage().resizable() for tensor in kept] == [True] * 3
    assert kernel.call_count == 1


def test_a_numpy_that_imports_tensors_read_only(monkeypatch, kernel):
    from_dlpack = np.from_dlpack
    monkeypatch.setattr(np, "from_dlpack", lambda x: np.broadcast_to(from_dlpack(x), x.shape))
    assert torch.equal(by_store(lambda p: SGD(p, lr=2)), by_pytorch(lambda p: SGD(p, lr=2)))
    assert kernel.call_count == 1
