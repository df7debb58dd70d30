"""Recurrent layers, variables, branches and loops."""

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

import bridge
from tests.frontends.tflite.building import SAME, Graph, activation, options
from tests.harness import check, operators

BATCH, DEPTH = 2, 5


def gates(g, weights, units, outputs, *, cifg=False, peephole=False, bias=None):
    """The 17 operands that all LSTMs list alike."""

    def four(make):
        return [None if cifg else make(), make(), make(), make()]

    wide = "int16" if bias else weights
    bias = bias or (lambda size: g.weights([size]))
    peepholes = four(lambda: g.weights([units], wide) if peephole else None)[:3]
    projection = [g.weights([outputs, units], weights), bias(outputs)] if outputs != units else [None, None]
    matrices = four(lambda: g.weights([units, DEPTH], weights)) + four(lambda: g.weights([units, outputs], weights))
    return [*matrices, *peepholes, *four(lambda: bias(units)), *projection]


def state(g, width, dtype="float32", q=None, batch=BATCH):
    return g.tensor([batch, width], dtype, q, variable=True)


def integer_lstm(g, x, units, outputs, batch=BATCH, **kind):
    output, hidden = (np.float32(1 / 110), 3), (np.float32(1 / 120), 0)
    operands = gates(g, "int8", units, outputs, bias=lambda n: g.constant(g.rng.integers(-3000, 3000, n)), **kind)
    states = [state(g, outputs, "int8", output, batch), state(g, units, "int16", (2**-11, 0), batch)]
    inner = [g.tensor([0]) for _ in range(4)] + [g.tensor([0], "int8", output if units == outputs else hidden)]
    table = activation("UnidirectionalSequenceLSTM", "TANH", cellClip=1.5 * (units != outputs), projClip=0.4)
    indices = [tensor.index for tensor in inner]
    return g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *operands, *states], table, q=output, intermediates=indices)


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_lstms(tmp_path, weights):
    g = Graph()
    x, clips = g.input([BATCH, 3, DEPTH]), {"cellClip": 0.4, "projClip": 0.1}
    plain = [x, *gates(g, weights, 4, 4), state(g, 4), state(g, 4)]
    g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", plain, activation("UnidirectionalSequenceLSTM", "TANH"))
    full = [*gates(g, weights, 6, 3, cifg=True, peephole=True), state(g, 3), state(g, 6)]
    table = activation("UnidirectionalSequenceLSTM", "RELU6", timeMajor=True, asymmetricQuantizeInputs=True, **clips)
    g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [g.input([3, BATCH, DEPTH]), *full], table)
    normed = [*gates(g, weights, 4, 4, peephole=True), state(g, 4), state(g, 4), *(g.weights([4]) for _ in range(4))]
    g.op("LSTM", [g.input([BATCH, DEPTH]), *normed], activation("LSTM", "TANH"))
    check(g.save(tmp_path), "onnx", constant=1)


def test_both_directions(tmp_path):
    g, steps = Graph(), 3
    x, extra = g.input([steps, BATCH, DEPTH]), g.input([steps, BATCH, DEPTH])
    for merges, stacked in [(True, False), (False, True)]:
        sides = [*gates(g, "float32", 4, 4), *gates(g, "float32", 4, 4), *(state(g, 4) for _ in range(4))]
        auxiliary = [extra, *(g.weights([4, DEPTH]) if stacked else None for _ in range(8))]
        table = activation("BidirectionalSequenceLSTM", "TANH", mergeOutputs=merges)
        results = [g.tensor([]) for _ in range(2 - merges)]
        g.op("BIDIRECTIONAL_SEQUENCE_LSTM", [x, *sides, *auxiliary], table, outputs=results)

    def rnn():
        return [g.weights([4, DEPTH]), g.weights([4, 4]), g.weights([4]), state(g, 4)]

    rows = g.input([BATCH, steps, DEPTH])
    table = activation("BidirectionalSequenceRNN", "TANH", mergeOutputs=True)
    g.op("BIDIRECTIONAL_SEQUENCE_RNN", [rows, *rnn(), *rnn(), None, None, None], table)
    g.op("UNIDIRECTIONAL_SEQUENCE_RNN", [rows, *rnn()], activation("SequenceRNN", "RELU"))
    g.op("RNN", [g.input([BATCH, DEPTH]), *rnn()], activation("RNN", "TANH"))
    found = operators(check(g.save(tmp_path), "onnx"))
    assert (found["LSTM"], found["RNN"], found["Loop"]) == (2, 4, 2)  # a second input needs a Loop


@pytest.mark.parametrize("shape", [[BATCH, DEPTH + 1], [BATCH, 2, DEPTH]])
@pytest.mark.parametrize("to", ["onnx", "ncnn"])
def test_an_rnn_whose_input_does_not_fit(tmp_path, shape, to):
    g = Graph()
    weights = [g.weights([4, DEPTH]), g.weights([4, 4]), g.weights([4])]
    g.op("RNN", [g.input(shape), *weights, state(g, 4)], activation("RNN", "TANH"))
    with pytest.raises(bridge.InvalidModelError, match=r"RNN .* (not fit its input|should have rank 2)"):
        bridge.convert(g.save(tmp_path), tmp_path, to=to, verify=False)


@pytest.mark.parametrize(("units", "shape"), [(0, [0, DEPTH]), (4, [1, DEPTH]), (4, [])])
def test_an_rnn_whose_weights_do_not_fit(tmp_path, units, shape):
    g = Graph()
    weights = [g.weights(shape, "int8"), g.weights([units, units], "int8"), g.weights([units])]
    g.op("RNN", [g.input([BATCH, DEPTH]), *weights, state(g, units)], activation("RNN", "TANH"))
    with pytest.raises(bridge.InvalidModelError, match=r"RNN .* should be"):
        bridge.convert(g.save(tmp_path), tmp_path, to="onnx", verify=False)


def test_integer_lstms(tmp_path):
    g, steps = Graph(), 40
    x = g.input([BATCH, steps, DEPTH], "int8")
    integer_lstm(g, x, 16, 16)
    integer_lstm(g, x, 16, 16, cifg=True, peephole=True)
    integer_lstm(g, x, 16, 8)
    check(g.save(tmp_path), "onnx", exact=True)


def _counter(g):
    """A variable that starts at random values, and one that is never written."""
    start = Graph(main=g)

    def handle(graph, name):
        return graph.op("VAR_HANDLE", [], options("VarHandle", container="", sharedName=name), dtype="resource")

    for name in ("total", "weight"):
        start.op("ASSIGN_VARIABLE", [handle(start, name), start.weights([3])], outputs=[])
    g.op("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=start.index), outputs=[])
    total, weight = (
        g.op("READ_VARIABLE", [handle(g, name)], dtype="float32", shape=[3]) for name in ("total", "weight")
    )
    total = g.op("ADD", [total, g.op("MUL", [g.input([3]), weight], activation("Mul"))], activation("Add"))
    g.op("ASSIGN_VARIABLE", [handle(g, "total"), total], outputs=[])
    g.op("NEG", [total])


def test_state_carries_from_run_to_run(tmp_path):
    g = Graph()
    _counter(g)
    integer_lstm(g, g.input([BATCH, 2, DEPTH], "int8"), 8, 8)
    x = g.input([BATCH, DEPTH])
    for weights in ("float32", "int8"):
        operands = [x, g.weights([6, DEPTH], weights), g.weights([6, 4], weights), g.weights([3]), state(g, 24)]
        g.op("SVDF", operands, activation("SVDF", "RELU", rank=2))
    operands = [g.weights([6, DEPTH], "int8"), g.weights([6, 4], "int16", reach=0.02), g.constant([9000, 0, -9000])]
    memory = state(g, 24, "int16", (np.float32(0.002), 0))
    g.rescaled(
        "SVDF", [g.input([BATCH, DEPTH], "int8"), *operands, memory], activation("SVDF", "RELU", rank=2), reach=0.2
    )
    source = g.save(tmp_path)
    conversion = check(source, "onnx")
    litert = Interpreter(str(source), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    session, count, states = onnxruntime.InferenceSession(conversion.files[0]), len(conversion.outputs), {}
    names = [output.name.removesuffix("_out") for output in session.get_outputs()[count:]]
    assert len(names) == 6
    for _ in range(5):
        feed = {}
        for port, each in zip(conversion.inputs, litert.get_input_details(), strict=True):
            feed[port.name] = g.rng.normal(0, 30 if port.quantization else 1, port.shape).astype(port.dtype)
            litert.set_tensor(each["index"], feed[port.name])
        litert.invoke()
        results = session.run(None, feed | states)
        states = dict(zip(names, results[count:], strict=True))
        for ours, theirs in zip(results[:count], litert.get_output_details(), strict=True):
            np.testing.assert_allclose(ours, litert.get_tensor(theirs["index"]), atol=1e-5)


def test_a_dynamic_batch_takes_the_size_of_the_state(tmp_path):
    g = Graph()
    operands = [g.input([None, None, DEPTH]), *gates(g, "float32", 4, 4), state(g, 4, batch=1), state(g, 4, batch=1)]
    g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, activation("UnidirectionalSequenceLSTM", "TANH"))
    conversion = check(g.save(tmp_path), "onnx")
    assert conversion.inputs[0].shape == (1, None, DEPTH)
    assert "to fit the state" in conversion.notes[0]


def _count_to(g, limit, x, step, shape, *, with_counter=False):
    """Applies `step` to `x` while a counter is below `limit`."""
    condition, body = Graph(main=g), Graph(main=g)
    counter, bound, _ = condition.input([], "int32"), condition.input([], "int32"), condition.input(shape, x.dtype, x.q)
    condition.op("LESS", [counter, bound], dtype="bool")
    counter, bound, value = body.input([], "int32"), body.input([], "int32"), body.input(shape, x.dtype, x.q)
    following = step(body, value, counter) if with_counter else step(body, value)
    body.outputs = [body.op("ADD", [counter, 1], activation("Add")), bound, following]
    table = options("While", condSubgraphIndex=condition.index, bodySubgraphIndex=body.index)
    results = [g.tensor([], "int32"), g.tensor([], "int32"), g.tensor(shape, x.dtype, x.q)]
    return g.op("WHILE", [0, limit, x], table, outputs=results)[2]


def test_loops(tmp_path):
    g = Graph()
    limit = g.op("FLOOR_MOD", [g.input([], "int32"), 4])

    def doubled(body, x):
        return body.op("CONCATENATION", [x, body.op("SIN", [x])], options("Concatenation"))

    _count_to(g, limit, g.input([2]), doubled, [None])
    _count_to(g, 3, g.input([40], "uint8"), lambda b, x: b.op("MUL", [x, x], activation("Mul")), [40])
    assert operators(check(g.save(tmp_path), "onnx", constant=2))["Loop"] == 2


def test_a_counted_loop_is_unrolled_for_a_static_target(tmp_path):
    g = Graph()
    g.outputs = [_count_to(g, 3, g.input([4]), lambda body, x: body.op("LOGISTIC", [x]), [4])]
    assert operators(check(g.save(tmp_path), "ncnn")) == {"Sigmoid": 3}


def test_branches_and_calls(tmp_path):
    g = Graph()
    sides = [Graph(main=g) for _ in range(3)]
    for side, kind in zip(sides, ("SIN", "EXP", "ABS"), strict=True):
        side.op(kind, [side.input([3])], shape=[3])
    x = g.input([3])
    table = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    g.op("IF", [g.input([1], "bool"), x], table, dtype="float32")
    attributes = list(flexbuffers.Dumps({}))
    table = options("StableHLOComposite", name="mine", compositeAttributes=attributes, decompositionSubgraphIndex=3)
    g.op("STABLEHLO_COMPOSITE", [x], table, shape=[3])
    assert operators(check(g.save(tmp_path), "onnx", samples=6)).keys() == {"Reshape", "If", "Abs"}


def test_a_subgraph_that_calls_itself(tmp_path):
    g = Graph()
    inner = Graph(main=g)
    for graph in (g, inner):
        graph.op("STABLEHLO_COMPOSITE", [graph.input([3])], options("StableHLOComposite", decompositionSubgraphIndex=1))
    with pytest.raises(bridge.InvalidModelError, match="call each other without end"):
        bridge.convert(g.save(tmp_path), tmp_path, to="onnx")


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
def test_dynamic_range_layers_in_a_loop_raise_no_alarm(tmp_path, to):
    def step(body, x):
        return body.op("FULLY_CONNECTED", [x, body.weights([16, 16], "int8"), None], activation("FullyConnected"))

    g = Graph()
    g.outputs = [_count_to(g, 3, g.input([4, 16]), step, [4, 16])]
    check(g.save(tmp_path), to)


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
@pytest.mark.parametrize("kind", [{}, {"cifg": True}, {"cifg": True, "peephole": True}, {"peephole": True}])
def test_a_usual_lstm_is_one_operator(tmp_path, to, kind):
    g = Graph()
    operands = [g.input([1, 6, DEPTH]), *gates(g, "float32", 4, 4, **kind), *(state(g, 4, batch=1) for _ in range(2))]
    g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, activation("UnidirectionalSequenceLSTM", "TANH"))
    has_layer = to == "onnx" or (to == "ncnn" and "peephole" not in kind)
    assert operators(check(g.save(tmp_path), to))["LSTM"] == has_layer


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
def test_a_cell_that_reaches_its_clip(tmp_path, to):
    """Keras exports a clip of 10. The cell climbs by 1 for 14 time steps, and then falls: past 0 only if clipped."""
    g = Graph()

    def four(shape, *numbers):
        return [g.constant(np.full(shape, number, np.float32), "float32") for number in numbers]

    weights = [*four((1, 1), 0, 0, 9, 0), *four((1, 1), 0, 0, 0, 0), None, None, None, *four(1, 9, 9, 0, 9), None, None]
    operands = [g.input([1, 26, 1]), *weights, state(g, 1, batch=1), state(g, 1, batch=1)]
    g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, activation("UnidirectionalSequenceLSTM", "TANH", cellClip=10.0))
    conversion = check(g.save(tmp_path), to, inputs=[np.float32([1] * 14 + [-1] * 12).reshape(1, 26, 1)])
    assert to != "ncnn" or operators(conversion)["LSTM"] == 26


@pytest.mark.parametrize("to", ["onnx", "ncnn"])
def test_a_body_that_needs_its_counter_as_a_constant(tmp_path, to):
    def step(body, x, counter):
        return body.op("CUMSUM", [x, counter], options("Cumsum"))

    g = Graph()
    g.outputs = [_count_to(g, 2, g.input([3, 4]), step, [3, 4], with_counter=True)]
    assert "Loop" not in operators(check(g.save(tmp_path), to))


@pytest.mark.parametrize(("to", "dtype"), [("ncnn", "float32"), ("tosa", "int8")])
def test_a_window_over_an_image_that_shrinks_each_round(tmp_path, to, dtype):
    def step(body, x):
        table = activation("Pool2D", padding=SAME, strideW=2, strideH=2, filterWidth=3, filterHeight=3)
        return body.op("AVERAGE_POOL_2D", [x], table)

    g = Graph()
    g.outputs = [_count_to(g, 2, g.input([1, 5, 8, 2], dtype), step, [1, None, None, 2])]
    assert check(g.save(tmp_path), to).outputs[0].shape == (1, 2, 2, 2)
