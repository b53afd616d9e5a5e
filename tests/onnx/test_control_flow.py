"""If, Loop, Scan and sequences, against ONNX Runtime and against the same programs in Python."""

import copy
import io
import pickle
import random

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from onnx.helper import make_node
from support.onnx_graphs import in_onnxruntime, make_model, normal
from support.peers import needs
from torch.export import Dim

import subpixel as sp
from subpixel.onnx.order import MAX_DEPTH

TRUE, FALSE, X = torch.tensor(True), torch.tensor(False), torch.tensor([1.0, -2.0])


def parse(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "mine": 1]>'
    return onnx.parser.parse_model(header + text)


def assert_as_onnxruntime(model, *calls, module=None):
    module, oracle = module or sp.onnx.load(model), in_onnxruntime(model)
    for inputs in calls:
        results = module(*map(torch.as_tensor, inputs))
        torch.testing.assert_close(results if isinstance(results, tuple) else (results,), oracle(*inputs))


# Both branches have a w and a t. The Loop's body reads from one and two graphs out.
NETWORK = """
network (bool deep, int64 n, float[N, 2] x) => (float[N, 2] y) <float[2] shift = {0.5, -0.25}> {
    y = If (deep) <
        then_branch = first () => (float[N, 2] t) <float[2, 2] w = {0.3, -0.7, 0.9, 0.2}> {
            t = Loop (n, "", x) <body = body (int64 i, bool go, float[N, 2] h) => (bool on, float[N, 2] new) {
                bias = Constant <value = float[2] {0.1, 0.2}> ()
                on = Identity (go)
                product = MatMul (h, w)
                biased = Add (product, bias)
                bent = Tanh (biased)
                new = Add (bent, shift)
            }>
        },
        else_branch = second () => (float[N, 2] t) <float[2, 2] w = {1.5, 0.5, -0.5, 2.5}> {
            t = MatMul (x, w)
        }
    >
}
"""


def network(deep, n, x, shift, w, bias, other):
    for _ in range(n if deep else 0):
        x = (x @ w + bias).tanh() + shift
    return x if deep else x @ other


def network_calls():
    return [
        (deep, torch.tensor(n), torch.tensor(normal(n + 2, 2))) for deep in (TRUE, FALSE) for n in (3, 0, 1)
    ]


def test_weights_in_subgraphs_get_the_gradients_of_the_same_program_in_python():
    module = sp.onnx.load(parse(NETWORK), trainable="all")
    assert_as_onnxruntime(parse(NETWORK), *network_calls())
    assert set(module.state_dict()) == set(dict(module.named_parameters())) == {"shift", "w", "bias", "w_"}
    weights = module.shift, module.w, module.bias, module.w_
    for deep, n, x in network_calls():
        x.requires_grad_()
        found, expected = (
            torch.autograd.grad(y.square().sum(), (x, *weights), materialize_grads=True)
            for y in (module(deep, n, x), network(deep, n, x, *weights))
        )
        torch.testing.assert_close(found, expected)


def test_layers_are_told_inside_subgraphs():
    module = sp.onnx.load(parse(NETWORK))
    assert set(dict(module.named_parameters())) == {"w", "bias", "w_"}
    assert set(module.state_dict()) == {"shift", "w", "bias", "w_"}


def test_it_pickles_copies_loads_a_state_and_changes_type():
    module, inputs = sp.onnx.load(parse(NETWORK)), network_calls()[0]
    module.w.data += 1
    expected, fresh = module(*inputs), sp.onnx.load(parse(NETWORK))
    assert not torch.equal(fresh(*inputs), expected)
    fresh.load_state_dict(module.state_dict())
    for other in fresh, pickle.loads(pickle.dumps(module)), copy.deepcopy(module):
        assert torch.equal(other(*inputs), expected)
    torch.testing.assert_close(module.double()(*inputs[:2], inputs[2].double()).float(), expected)
    assert module.to("meta")(*inputs[:2], inputs[2].double().to("meta")).shape == expected.shape


def test_a_weight_that_reaches_the_output_only_on_a_later_trip_trains():
    module = sp.onnx.load(
        parse("""
        g (float[2] x) => (float[2] y) <int64 n = {2}, float[2] w = {3, 4}, float[2] limit = {9, 9}> {
            y, unused = Loop (n, "", x, x) <body = body (i, go, a, b) => (on, b, c) {
                c = Mul (a, w)
                small = Less (a, limit)
                last = Constant <value_int = 1> ()
                on = Gather (small, last)
            }>
        }"""),
        trainable="all",
    )
    module(X).sum().backward()
    assert {name: w.grad.tolist() for name, w in module.named_parameters()} == {"w": X.tolist()}


def test_training_mode_reaches_a_branch():
    model = parse("""
        g (bool c, float[N, 1] x, float[1] given) => (float[N, 1] y) <float[1] one = {1}> {
            y = If (c) <
                then_branch = a () => (t) <float[1] mean = {0}> {
                    t = BatchNormalization <momentum = 0.5> (x, one, one, mean, given)
                },
                else_branch = b () => (t) { t = Dropout (x) }
            >
        }""")
    module, x, given = sp.onnx.load(model), torch.full((100, 1), 4.0), torch.ones(1)
    assert torch.equal(module(FALSE, x, given), x)
    assert module.train()(FALSE, x, given).unique().tolist() == [0, 8]
    module(TRUE, x, given)
    assert (module.state_dict()["mean"].item(), given.item()) == (2, 1)


def counting(count, condition):
    return parse(f"""
        g (int64 n, bool c, float[2] x) => (float[2] y, float[T, 2] steps, int64[T] numbers)
        <float top = {{9}}> {{
            y, steps, numbers = Loop ({count}, {condition}, x) <
                body = body (int64 i, bool go, float[2] a) => (bool on, float[2] b, float[2] s, int64 j) {{
                    b = Add (a, a)
                    s = Neg (a)
                    j = Identity (i)
                    largest = ReduceMax <keepdims = 0> (b)
                    on = Less (largest, top)
                }}
            >
        }}""")


@pytest.mark.parametrize("count", ["n", '""'])
@pytest.mark.parametrize("condition", ["c", '""'])
def test_a_loop_ends_by_its_count_or_its_condition(count, condition):
    calls = [(np.array(n), c, X) for n in (-1, 0, 1, 3, 50) for c in (TRUE, FALSE)]
    assert_as_onnxruntime(counting(count, condition), *calls)


def test_scan_outputs_of_no_trips_have_inferred_types():
    model = counting("n", "c")
    for value in model.graph.node[0].attribute[0].g.output:
        value.ClearField("type")
    model.graph.node[0].attribute[0].g.node[1].input[0] = "x"
    assert_as_onnxruntime(model, (np.array(0), TRUE, X))
    model.graph.input[2].ClearField("type")
    with pytest.raises(ValueError, match="does not give the type of its scan outputs"):
        sp.onnx.load(model)(torch.tensor(0), TRUE, X)


@pytest.mark.parametrize("count", ['""', "most"])
@pytest.mark.parametrize("again", ["Identity (go)", "Identity (c)", "Or (go, c)"])
def test_a_loop_that_cannot_end_is_an_error(count, again):
    module = sp.onnx.load(
        parse(f"""
        g (bool c, float[2] x) => (float[2] y) <int64 most = {{{2**63 - 1}}}> {{
            y = Loop ({count}, c, x) <body = body (i, go, a) => (on, b) {{ on = {again}  b = Neg (a) }}>
        }}""")
    )
    assert torch.equal(module(FALSE, X), X)
    with pytest.raises(ValueError, match="would never end"):
        module(TRUE, X)


def random_graph(draw, depth, outer, inputs=()):
    """Nodes that give a float[2]. Siblings use the same names, and all nodes are shuffled."""
    known, nodes = [*outer, *inputs], []

    def subgraph(inputs=(), first=()):
        inner, result = random_graph(draw, depth + 1, known, [name for name, kind, _ in inputs if kind == 1])
        outputs = [*first, (result, 1, [2])]
        ends = ([helper.make_tensor_value_info(*value) for value in side] for side in (inputs, outputs))
        return helper.make_graph(inner, "inner", *ends)

    for number in range(3):
        name, kind = (
            f"t{depth}_{number}",
            draw.choice(["Sub", "Sin", "Constant", "If", "Loop"][: 5 - depth // 3 * 2]),
        )
        if kind == "If":
            branches = {"then_branch": subgraph(), "else_branch": subgraph()}
            nodes.append(make_node("If", [draw.choice("pq")], [name], **branches))
        elif kind == "Loop":
            go = (f"go{depth}", onnx.TensorProto.BOOL, [])
            body = subgraph([(f"i{depth}", onnx.TensorProto.INT64, []), go, (f"a{depth}", 1, [2])], [go])
            nodes.append(
                make_node("Loop", ["n", draw.choice(["p", ""]), draw.choice(known)], [name], body=body)
            )
        elif kind == "Constant":
            nodes.append(make_node(kind, [], [name], value_floats=[draw.random(), draw.random()]))
        else:
            nodes.append(make_node(kind, draw.choices(known, k=1 + (kind == "Sub")), [name]))
        known.append(name)
    nodes.append(make_node("Sum", known[-4:], [f"y{depth}"]))
    return nodes, f"y{depth}"


def shuffle(graph, draw):
    nodes = draw.sample([copy.deepcopy(node) for node in graph.node], len(graph.node))
    del graph.node[:]
    graph.node.extend(nodes)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            shuffle(attribute.g, draw)


@pytest.mark.parametrize("seed", range(12))
def test_random_nested_programs_with_nodes_in_any_order(seed):
    draw = random.Random(seed)
    nodes, result = random_graph(draw, 0, ["x"])
    inputs = {"p": np.array(True), "q": np.array(True), "n": np.array(2), "x": normal(2)}
    model = make_model(nodes, inputs, [result])
    shuffle((shuffled := copy.deepcopy(model)).graph, draw)
    calls = [(p, q, np.array(n), X) for p in (TRUE, FALSE) for q in (TRUE, FALSE) for n in (0, 2)]
    assert_as_onnxruntime(model, *calls, module=sp.onnx.load(shuffled))


def test_a_name_means_the_nearest_tensor_and_a_branch_may_return_an_outer_one():
    module = sp.onnx.load(
        parse("""
        g (bool c, float[2] x) => (float[2] y, float[2] t) <float[2] w = {1, 1}> {
            y = If (c) <
                then_branch = a () => (t) <float[2] w = {10, 10}> { t = Add (x, w) },
                else_branch = b () => (later) {}
            >
            later = Add (x, w)
            t = Neg (y)
        }""")
    )
    assert [module(c, X)[1].tolist() for c in (TRUE, FALSE)] == [[-11, -8], [-2, 1]]


def test_a_fault_in_a_branch_shows_only_if_it_is_taken():
    module = sp.onnx.load(
        parse("""
        g (bool[N] c, float[2] x) => (float[2] y) <int64[2] table = {1, 2}, int64 far = {5}> {
            y = If (c) <then_branch = a () => (t) { t = Gather (table, far) }, else_branch = b () => (x) {}>
        }""")
    )
    assert torch.equal(module(FALSE[None], X), X)
    with pytest.raises(IndexError, match=r"Gather node 't'\nin the ONNX If node 'y'"):
        module(TRUE[None], X)
    with pytest.raises(ValueError, match=r"condition must have one element, got shape \(2,\)"):
        module(X > 0, X)


def test_functions_hold_subgraphs_and_are_called_in_them():
    model = parse("""
        g (bool c, float[2] x) => (float[2] y) {
            a = mine.Maybe <slope = 0.25> (c, x)
            y = If (c) <
                then_branch = first () => (float[2] t) { t = mine.Maybe (c, a) },
                else_branch = second () => (float[2] t) { t = Abs (a) }
            >
        }
        <domain: "mine", opset_import: ["": 18]>
        Maybe <slope: float = 0.5> (p, u) => (v) {
            v = If (p) <
                then_branch = first () => (float[2] t) {
                    t = Add (a, a)
                    a = LeakyRelu <alpha: float = @slope> (u)
                },
                else_branch = second () => (float[2] t) { t = Add (u, u) }
            >
        }""")
    assert [sp.onnx.load(model)(c, X).tolist() for c in (TRUE, FALSE)] == [[4, -1], [2, 4]]


def test_a_function_of_another_opset_is_not_misread_in_its_subgraphs():
    text = """
        g (bool c, float[2] x) => (y) { y = mine.Old (c, x) }
        <domain: "mine", opset_import: ["": 13]>
        Old (p, u) => (v) {
            v = If (p) <then_branch = a () => (t) { t = Neg (u) }, else_branch = b () => (t) { t = STEP (u) }>
        }"""
    assert torch.equal(sp.onnx.load(parse(text.replace("STEP", "Abs"), opset=14))(FALSE, X), X.abs())
    with pytest.raises((NotImplementedError, ValueError), match=r"Old|opset"):  # Relu changed in 14
        sp.onnx.load(parse(text.replace("STEP", "Relu"), opset=14))


def test_outputs_stop_before_an_unsupported_subgraph_whose_faults_are_all_listed():
    model = parse("""
        g (bool c, float[2] x) => (float[2] y) {
            before = Neg (x)
            y = If (c) <
                then_branch = a () => (t) { t = Det (before) },
                else_branch = b () => (t) { u = Det (x)  t = Relu <slope = 1.0> (u)  unused = Mystery (x) }
            >
        }""")
    with pytest.raises(
        NotImplementedError, match=r":\n  - Relu with attribute slope\n  - operator Det \(2 nodes\)$"
    ):
        sp.onnx.load(model)
    assert torch.equal(sp.onnx.load(model, outputs=["before"])(TRUE, X), -X)
    with pytest.raises(ValueError, match=r"none called \['u'\]"):
        sp.onnx.load(model, outputs=["u"])


def choice(branch, outputs="y", condition="c"):
    return f"{outputs} = If ({condition}) <then_branch = a () => (x) {{}}, else_branch = b {branch}>"


SCAN = "<body = b (s, e) => (s, e) {}, num_scan_inputs ="


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            choice("() => (x, x) {}"),
            "If node 'y' needs its else_branch to have 0 inputs and 1 outputs, not 0 and 2",
        ),
        (choice("(u) => (u) {}"), "not 1 and 1"),
        (choice("() => (x) {}", "y, z"), "then_branch to have 0 inputs and 2 outputs"),
        (choice("() => (t) {}"), r"no node gives the outputs \['t'\] of graph 'b'"),
        (choice("() => (t) { t = Neg (q) }"), r"gives \['q'\] to node 't'"),
        (choice("() => (t) { t = Neg (u)  u = Neg (t) }"), "from a cycle"),
        (choice("() => (t) { t = Neg (y) }"), r"node 'y' reads \['y'\] from a cycle"),
        (choice("() => (t) { t = Neg (x)  t = Abs (x) }"), r"graph 'b' gives \['t'\] more than once"),
        (choice("() => (t) { t = Neg (x) }", "z") + " y = Neg (t)", r"gives \['t'\] to node 'y'"),
        ('y = Loop ("", c, x) <body = b (i, go) => (go, x) {}>', "body to have 3 inputs and 2 outputs"),
        ('y = Loop ("", c, x, x) <body = b (i, go, u, v) => (go, u) {}>', "carries 2 values, but has 1"),
        ('y, z = Loop ("", c, "", x) <body = b (i, go, u, v) => (go, u, v) {}>', "omits an input"),
        (f"y, z = Scan (x, x) {SCAN} 0>", "num_scan_inputs=0 and 2 inputs"),
        (f"y, z = Scan (x, x) {SCAN} 3>", "num_scan_inputs=3 and 2 inputs"),
        (f"y, z = Scan (x, x) {SCAN} 1, scan_input_axes = [0, 0]>", r"scan_input_axes=\[0, 0\] for 1"),
        (f"y, z = Scan (x, x) {SCAN} 1, scan_output_directions = [2]>", r"directions=\[2\]"),
        ("y = SequenceMap (x) <body = b (u, v) => (u) {}>", "body to have 1 inputs"),
    ],
    ids=lambda text: text[:24],
)
def test_malformed_subgraphs_are_errors(nodes, message):
    with pytest.raises(ValueError, match=f"the model is malformed: .*{message}"):
        sp.onnx.load(parse(f"g (bool c, float[2] x) => (y) {{ {nodes} }}"))


def nesting(depth, call="Neg"):
    """Built in place, as a copy of so deep a message can fail."""
    model = parse("g (bool c, float[2] x) => (y) {}")
    graph = model.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=["y"])
        other, graph = (
            node.attribute.add(name=f"{side}_branch", type="GRAPH").g for side in ("else", "then")
        )
        other.output.add(name="x")
        graph.output.add(name="y")
    graph.node.add(op_type=call, input=["x"] if call == "Neg" else ["c", "x"], output=["y"])
    graph.node[0].domain = "" if call == "Neg" else "mine"
    return model


def test_nesting_has_a_limit():
    module = sp.onnx.load(nesting(MAX_DEPTH).SerializeToString())
    assert torch.equal(copy.deepcopy(pickle.loads(pickle.dumps(module)))(TRUE, X), -X)
    deep = [nesting(MAX_DEPTH + 1), nesting(2000), nesting(40).SerializeToString()]
    for depth in 13, 20:  # together with a function's
        deep.append(nesting(depth, "Inner"))
        function = deep[-1].functions.add(domain="mine", name="Inner", input=["c", "x"], output=["y"])
        function.opset_import.add(version=18)
        function.node.extend(nesting(depth).graph.node)
    for model in deep:
        with pytest.raises(ValueError, match=f"more than {MAX_DEPTH} deep"):
            sp.onnx.load(model)


SCANNING = """
g (float[2] h, float[2, T] x, float[T, 2] z) => (float[2] last, float[2, T] a, float[T, 2] b)
<float[2, 2] w = {0.3, -0.7, 0.9, 0.2}> {
    last, a, b = Scan (h, x, z) <
        num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
        scan_output_axes = [1, 0], scan_output_directions = [1, 0],
        body = body (float[2] s, float[2] u, float[2] v) => (float[2] new, float[2] p, float[2] q) {
            p = MatMul (s, w)
            q = Mul (u, v)
            new = Add (p, q)
        }
    >
}"""


def test_scan_along_any_axis_in_either_direction():
    assert_as_onnxruntime(parse(SCANNING), *[(X, normal(2, n), normal(n, 2)) for n in (1, 4)])
    module = sp.onnx.load(parse(SCANNING), trainable="layers").double()
    assert [name for name, _ in module.named_parameters()] == ["w"]
    inputs = [torch.tensor(normal(*shape)).double().requires_grad_() for shape in ((2,), (2, 3), (3, 2))]
    assert torch.autograd.gradcheck(module, inputs)
    assert [y.shape for y in module(X, torch.ones(2, 0), torch.ones(0, 2))] == [(2,), (2, 0), (0, 2)]
    with pytest.raises(ValueError, match=r"scan inputs must have one length, got \[3, 2\]"):
        module(*inputs[:2], torch.ones(2, 2))


def test_scan_8_has_a_batch_of_lengths():
    text = """
        g (int64[3] lengths, float[3, 2] h, float[3, 4, 2] x) => (float[3, 2] last, float[3, 4, 2] all) {
            last, all = Scan (lengths, h, x) <
                num_scan_inputs = 1, directions = [1],
                body = body (float[2] s, float[2] u) => (float[2] new, float[2] p) {
                    new = Sub (u, s)
                    p = Neg (new)
                }
            >
        }"""
    assert_as_onnxruntime(parse(text, opset=8), (np.array([4, 1, 2]), normal(3, 2), normal(3, 4, 2)))


def test_sequences_are_lists_and_an_empty_optional_is_none():
    module = sp.onnx.load(
        parse("""
        g (optional(float[2]) extra, seq(float[2]) s, int64 at) => (seq(float[2]) t, optional(float[2]) o) {
            o = Identity (extra)
            has = OptionalHasElement (extra)
            t = If (has) <
                then_branch = a () => (u) { e = OptionalGetElement (extra)  u = SequenceInsert (s, e, at) },
                else_branch = b () => (u) { u = SequenceErase (s, at) }
            >
        }""")
    )
    given, at = [X, 2 * X], torch.tensor(-1)
    torch.testing.assert_close(module(-X, given, at), ([X, -X, 2 * X], -X))
    torch.testing.assert_close(module(None, tuple(given), at), ([X], None))
    assert len(given) == 2
    with pytest.raises(IndexError, match="position 2 is out of range for a sequence of 2"):
        module(None, given, torch.tensor(2))
    for wrong in X, [1.0], None:
        with pytest.raises(TypeError, match="input 's' is a sequence"):
            module(None, wrong, at)
    (length,) = sp.onnx.backend.run_node(make_node("SequenceLength", ["s"], ["n"]), [[normal(2), normal(3)]])
    assert length == 2
    with pytest.raises(TypeError, match="must be a sequence, got Tensor"):
        sp.onnx.backend.run_node(make_node("SequenceLength", ["s"], ["n"]), [normal(2)])


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(2, 2)

    def forward(self, x):
        state, states = torch.zeros(1, 2), []
        for row in x.split(1):
            state = self.cell(state + row)
            if bool(state.sum() > 0):
                state = -state
            states.append(state)
        return torch.stack(states)


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_module_with_a_list_trains_as_the_original():
    torch.manual_seed(0)
    original, file, x = Scripted(), io.BytesIO(), torch.tensor(normal(5, 2))
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "opset_version": 13, "dynamo": False}
    torch.onnx.export(torch.jit.script(original), (x[:2],), file, **options)
    module = sp.onnx.load(file.getvalue(), trainable="layers")
    assert_as_onnxruntime(file.getvalue(), (x,), module=module)
    found, expected = (
        torch.autograd.grad(m(x).square().sum(), list(m.parameters())) for m in (module, original)
    )
    torch.testing.assert_close(found, expected)


def again(model, inputs, **options):
    return torch.onnx.export(sp.onnx.load(model), inputs, dynamo=True, verbose=False, **options).model_proto


@needs("torch", "2.14")
def test_branches_and_loops_export_again():
    shapes = ((None, None, {0: Dim.DYNAMIC}),)
    exported = again(parse(NETWORK), network_calls()[0], dynamic_shapes=shapes)
    assert_as_onnxruntime(exported, *network_calls(), module=sp.onnx.load(parse(NETWORK)))
    assert_as_onnxruntime(exported, *network_calls())


SIZED = """
g (float[N, M] x) => (y, steps) <int64 one = {1}, int64[1] last = {1}, bool yes = {1}> {
    shape = Shape (x)
    width = Gather (shape, one)
    is_one = Equal (width, one)
    z = If (is_one) <
        then_branch = a () => (t) { t = Squeeze (x, last) },
        else_branch = b () => (t) { u = Flatten <axis = 0> (x)  t = Reshape (u, shape) }
    >
    y, steps = Loop (width, yes, z) <body = c (int64 i, bool go, h) => (on, new, i) {
        on = Identity (yes)
        new = Sin (h)
    }>
}"""


@pytest.mark.parametrize("width", [1, 3])
def test_conditions_on_fixed_sizes_need_no_values(width):
    module, x = sp.onnx.load(parse(SIZED)), torch.tensor(normal(4, width))
    assert module(x.to("meta"))[0].shape == module(x)[0].shape
    program = torch.export.export(module, (x[:2],), dynamic_shapes=(({0: Dim("rows")},),), strict=False)
    assert "higher_order" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), module(x))


@pytest.mark.filterwarnings("ignore")
def test_what_an_export_would_get_wrong_is_refused():
    module, inputs = sp.onnx.load(counting("n", "c")), (torch.tensor(2), TRUE, X)
    with pytest.raises(NotImplementedError, match="tracing would fix the trip count"):
        torch.jit.trace(module, inputs)
    with pytest.raises(NotImplementedError, match="only for a fixed number of trips"):
        torch.export.export(module, inputs, strict=False)
    module = sp.onnx.load(parse("g (boxes, scores) => (y) { y = NonMaxSuppression (boxes, scores) }"))
    with pytest.raises(NotImplementedError, match="NonMaxSuppression cannot be traced"):
        torch.jit.trace(module, (torch.ones(1, 1, 4), torch.ones(1, 1, 1)))
