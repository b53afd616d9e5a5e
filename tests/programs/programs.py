"""Ordinary things that people do with a model. Each takes one and two sets of inputs, and gives results."""

import copy
import io
import pickle

import torch
from support.peers import require
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def _step(model, inputs, call=None):
    """The result, and the gradients that a loss of it leaves on the parameters."""
    model.zero_grad()
    result = (model if call is None else call)(*inputs)
    result.float().sin().sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return result.detach(), {name: getattr(g, "full_tensor", g.clone)() for name, g in grads.items()}


def _in_float64(model, inputs):
    return model.double(), [x.double() for x in inputs]


def training_at_batch_1(model, inputs, others):
    model, inputs = _in_float64(model.train(), inputs)
    optimizer, steps = torch.optim.SGD(model.parameters(), 1e-3), []
    for _ in range(2):
        steps.append(_step(model, inputs))
        optimizer.step()
    return steps, model.state_dict()


def channels_last(model, inputs, others):
    model, (image, *rest) = _in_float64(model, others)
    layout = {"memory_format": torch.channels_last}
    return _step(model.to(**layout), (image.to(**layout), *rest))


def autocast(model, inputs, others):
    with torch.autocast("cpu"):
        result, grads = _step(model, inputs)
    return result, {name: (grad.dtype, bool(grad.isfinite().all())) for name, grad in grads.items()}


def checkpointing(model, inputs, others):
    model, (image, *rest) = _in_float64(model, inputs)
    return [
        _step(
            model,
            (image.requires_grad_(), *rest),
            lambda *x, r=reentrant: checkpoint(model, *x, use_reentrant=r),
        )
        for reentrant in (True, False)
    ]


def ddp(model, inputs, others):
    model, inputs = _in_float64(model, inputs)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    return [_step(model, inputs, wrapped) for _ in range(2)]


def fsdp(model, inputs, others):
    model, inputs = _in_float64(model, inputs)
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    require("torch.distributed.fsdp").fully_shard(model, mesh=mesh, reshard_after_forward=True)
    return [_step(model, inputs) for _ in range(2)]


def compiled(model, inputs, others):
    torch.compiler.reset()
    model, inputs = _in_float64(model, inputs)
    return _step(model, inputs, torch.compile(model, backend="aot_eager"))


def fx(model, inputs, others):
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    extraction = require("torchvision.models.feature_extraction")
    last = extraction.get_graph_node_names(model)[1][-1]
    return traced(*others), extraction.create_feature_extractor(model, {last: "last"})(*others)


def jit_trace(model, inputs, others):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, inputs, check_trace=False), saved)
    return torch.jit.load(io.BytesIO(saved.getvalue()))(*(others if model.takes_any_size else inputs))


def jit_script(model, inputs, others):
    return torch.jit.script(model)(*others)


def export(model, inputs, others):
    program = torch.export.export(model, inputs)
    return program.module()(*inputs), "subpixel" in program.graph_module.code and model.is_patched


def _run_onnx(data, inputs):
    session = require("onnxruntime").InferenceSession(data)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def onnx(model, inputs, others):
    exported = torch.onnx.export(model, inputs, dynamo=True, opset_version=19, verbose=False, optimize=False)
    return _run_onnx(exported.model_proto.SerializeToString(), inputs)


def onnx_by_torchscript(model, inputs, others):
    saved, names = io.BytesIO(), [f"input{index}" for index in range(len(inputs))]
    axes = {name: [0, 2, 3] if x.ndim == 4 else [0] for name, x in zip(names, inputs, strict=True)}
    options = {"input_names": names, "dynamic_axes": axes if model.takes_any_size else None}
    torch.onnx.export(model, inputs, saved, dynamo=False, opset_version=model.oldest_opset, **options)
    return _run_onnx(saved.getvalue(), others if model.takes_any_size else inputs)


def pickling(model, inputs, others):
    data = pickle.dumps(model)
    return (
        pickle.loads(data)(*others),
        copy.deepcopy(model)(*others),
        b"subpixel" in data and model.is_patched,
    )


def flops(model, inputs, others):
    with FlopCounterMode(display=False) as counter:
        _step(model, inputs)
    return counter.get_total_flops()


PROGRAMS = (
    training_at_batch_1, channels_last, autocast, checkpointing, ddp, fsdp, compiled, fx, jit_trace,
    jit_script, export, onnx, onnx_by_torchscript, pickling, flops,
)  # fmt: skip
