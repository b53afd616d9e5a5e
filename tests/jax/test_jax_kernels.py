"""JAX arrays on the CPU run the kernels, under every transform."""

import json

import numpy as np
import pytest
from support.cases import BASIC, VARIANTS, each, make, parameters
from support.evaluation import assert_close, assert_kernels_ran, evaluate, kernel_name, reference
from support.peers import require

import subpixel as sp

jax = require("jax")
jnp, _ = jax.numpy, require("jax.export")
pytestmark = pytest.mark.usefixtures("quick_compiler", "jax_in_float64")

FEW = {name: VARIANTS[name] for name in ("deform_conv2d", "deform_attention", "roi_align-max", "resize-crop")}


def functional(case, layout=None):
    case = case.to("jax", layout=layout)
    return case.positional, tuple(case.arrays[name] for name in case.differentiable)


def loss_of(function):
    return lambda *arrays: jnp.sin(function(*arrays)).sum()


def step_of(function, count):
    return jax.value_and_grad(loss_of(function), range(count))


@each(BASIC)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_step_is_one_kernel_each_way_and_copies_nothing(case, layout, kernel_calls):
    function, arrays = functional(case, layout)

    def step(arrays, grad):
        result, pullback = jax.vjp(function, *arrays)
        return result, pullback(grad)

    grad = jnp.ones(jax.eval_shape(function, *arrays).shape)
    compiled = jax.jit(step).lower(arrays, grad).compile()
    jax.block_until_ready(compiled(arrays, grad))
    name = kernel_name(case.operator)
    assert kernel_calls == {f"cpu.{name}.forward": 1, f"cpu.{name}.backward": 1}
    assert not {"copy", "transpose"} & {word.partition("(")[0] for word in compiled.as_text().split()}


def test_the_backend_is_part_of_a_trace(kernel_calls):
    function, arrays = functional(BASIC["interpolate"])
    jitted, counts = jax.jit(function), []
    for name in ("reference", "cpu", "reference"):
        with sp.backend(name):
            jitted(*arrays).block_until_ready()
        counts.append(kernel_calls.total())
    jitted(*arrays).block_until_ready()
    assert [*counts, kernel_calls.total()] == [0, 1, 1, 2]


@each(VARIANTS)
def test_vmap_of_gradients_over_each_argument(case, kernel_calls):
    function, arrays = functional(case)
    step = step_of(function, len(arrays))

    @jax.jit
    def mapped():
        stacks = [jnp.stack([array, array * 0.98], -1) for array in arrays]
        axes = [[-1 if other == at else None for other in range(len(arrays))] for at in {0, len(arrays) - 1}]
        found = [jax.vmap(step, -1)(*stacks)]
        return found + [
            jax.vmap(step, each)(*[s if a else x for a, s, x in zip(each, stacks, arrays, strict=True)])
            for each in axes
        ]

    moved = [array * 0.98 for array in arrays]
    points = [moved] + [[*arrays[:at], moved[at], *arrays[at + 1 :]] for at in {0, len(arrays) - 1}]
    one = jax.jit(step)
    for found, point in zip(mapped(), points, strict=True):
        assert_close(jax.tree.map(lambda x: x[1], found), one(*point))
    assert_kernels_ran(kernel_calls, case)


@pytest.mark.parametrize("operator", ["deform_aggregate", "roi_align"])
def test_hessians(operator, kernel_calls):
    case = make(
        operator, batch=1, channels=1, size=(2, 2), **({"box_grad": True} if operator == "roi_align" else {})
    )
    function, arrays = functional(case)
    loss, every = loss_of(function), range(len(arrays))
    found = (
        jax.jit(jax.hessian(loss, every))(*arrays),
        jax.jit(jax.jacrev(jax.jacfwd(loss, every), every))(*arrays),
    )
    assert_kernels_ran(kernel_calls, case)
    with sp.backend("reference"):
        assert_close(found, [jax.jit(jax.hessian(loss, every))(*arrays)] * 2)


@each(FEW)
def test_checkpoint_scan_and_disabled_jit(case):
    function, arrays = functional(case)
    expected = jax.jit(step_of(function, len(arrays)))(*arrays)

    def scanned(*arrays):
        return jax.lax.scan(lambda _, __: (None, jax.checkpoint(function)(*arrays)), None, length=1)[1]

    assert_close(jax.jit(step_of(scanned, len(arrays)))(*arrays), expected)
    with jax.disable_jit():
        assert_close(step_of(function, len(arrays))(*arrays), expected)


@pytest.mark.parametrize("operator", ["interpolate", "roi_align", "deform_aggregate"])
def test_linear_transpose(operator):
    function, (image, *rest) = functional(BASIC[operator])
    result, pullback = jax.vjp(lambda image: function(image, *rest), image)
    assert_close(jax.linear_transpose(lambda image: function(image, *rest), image)(result), pullback(result))


def test_a_source_is_not_kept_for_the_backward_pass():
    image = jnp.ones((1, 2, 30, 30))
    _, pullback = jax.vjp(lambda x: sp.interpolate(x, 4, mode="bilinear"), image)
    assert not [leaf for leaf in jax.tree.leaves(pullback) if leaf.size >= image.size]


@each({name.replace("max", "box_grad"): VARIANTS[name.replace("max", "box_grad")] for name in FEW})
def test_other_platforms_and_export_get_the_reference(case, kernel_calls):
    """A gradient penalty has jets in both passes."""
    function, arrays = functional(case)

    def penalty(*arrays):
        return sum(jnp.square(part).sum() for part in step_of(function, len(arrays))(*arrays)[1])

    jitted = jax.jit(jax.grad(penalty, range(len(arrays))))
    assert "custom_call" not in jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    found = jax.block_until_ready(jax.export.export(jitted)(*arrays).call(*arrays))
    assert not kernel_calls
    assert_close(found, jitted(*arrays), 1e-10)
    assert_kernels_ran(kernel_calls, case)


@each(BASIC)
def test_export_with_a_symbolic_batch(case):
    case, (batch,) = case.to("jax"), jax.export.symbolic_shape("batch")
    names = [name for name in case.arrays if name not in (*parameters(case), "boxes")]
    shapes = [jax.ShapeDtypeStruct((batch, *case.arrays[name].shape[1:]), jnp.float64) for name in names]
    function = jax.jit(lambda *arrays: case.run(**dict(zip(names, arrays, strict=True))))
    arrays = [jnp.concatenate([case.arrays[name], -case.arrays[name][:1]]) for name in names]
    assert_close(jax.export.export(function)(*shapes).call(*arrays), function(*arrays))


def test_sizes_may_repeat_a_symbolic_batch():
    function = jax.jit(lambda x: sp.resize(x, (x.shape[0], 4, 6, 2), mode="linear"))
    shape, image = jax.export.symbolic_shape("batch, 2, 3, 2"), jnp.arange(36.0).reshape(3, 2, 3, 2)
    assert_close(
        jax.export.export(function)(jax.ShapeDtypeStruct(shape, image.dtype)).call(image), function(image)
    )
    with pytest.raises(ValueError, match="axis 0"):
        jax.export.export(jax.jit(lambda x: sp.resize(x, 5, axes=0)))(
            jax.ShapeDtypeStruct(shape, image.dtype)
        )


def test_an_error_in_a_kernel_reaches_the_caller():
    case = BASIC["deform_attention"].to("jax")
    function = jax.jit(lambda shapes: case.run(spatial_shapes=shapes))
    with pytest.raises(Exception, match="spatial_shapes must be"):
        function(jnp.array([[50, 60], [3, 3]])).block_until_ready()
    assert_close(evaluate(BASIC["deform_attention"], "jax"), reference(BASIC["deform_attention"]))


SHARDED = """
import json
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from subpixel.catalog import OPERATORS
from subpixel.cpu.program import Program

batches, run = [], Program.run
Program.run = lambda program, *arguments: (
    program.step and batches.append(len(program.parameters[sum(program.step.wanted)])),
    run(program, *arguments))
report = {}
for operator in ("deform_conv2d", "deform_attention", "interpolate", "roi_align", "warp"):
    shared = {"by": "affine", "items": 1} if operator == "warp" else {}
    case = OPERATORS[operator].make(batch=4, **shared).to("jax", "float32")
    names = case.differentiable
    arrays = [case.arrays[name] for name in names]
    specs = tuple(P() if name in ("weight", "bias", "matrix") else P("data") for name in names)

    def step(function):
        return jax.jit(jax.value_and_grad(lambda *x: jnp.sin(function(*x)).sum(), range(len(names))))

    expected = jax.block_until_ready(step(case.positional)(*arrays))
    for kind in ("auto", "explicit", "manual")[: 2 if operator == "roi_align" else 3]:
        types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2
        mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=types)
        function = case.positional
        if kind == "manual":
            function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=P("data"))
        batches.clear()
        with (jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh)(mesh):
            placed = [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in zip(arrays, specs)]
            found = jax.block_until_ready(step(function)(*placed))
            if operator in ("warp", "roi_align"):  # without jit, their numbers are one more operand
                found = found, jax.block_until_ready(step(function).__wrapped__(*placed))
        wanted = [expected] * 2 if operator in ("warp", "roi_align") else expected
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, err_msg=f"{operator} {kind}")
        report[f"{operator} {kind}"] = sorted(set(batches))
print(json.dumps(report))

# The process ends cleanly with calls still queued.
image = jnp.ones((4, 64, 200, 200))
for _ in range(20):
    OPERATORS["interpolate"].function(image, 400, mode="bicubic")
"""


def test_each_device_runs_the_kernels_on_its_own_images(python):
    report = json.loads(
        python("-c", SHARDED, JAX_NUM_CPU_DEVICES="4", JAX_DISABLE_MOST_OPTIMIZATIONS="1").stdout
    )
    assert len(report) == 14
    for name, batches in report.items():  # a box may name any image, so those are gathered
        assert batches == ([3, 4] if name.startswith("roi_align") else [2]), name


def test_tiny_numbers_survive_in_numpy_calls():
    """XLA's threads flush them to zero, and so would a thread that was started from one."""
    image = np.full((1, 16, 256, 256), 1e-40, np.float32)
    sp.interpolate(jnp.asarray(image), 300, mode="bilinear").block_until_ready()
    assert (sp.interpolate(image, 300, mode="bilinear") > 0).all()
