"""Attention as models spell it, on every kernel set, against onnxruntime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.stages.ingest.models import model_of, onnxruntime
from tests.stages.kernels.nets import FLOAT_SETS, Net, runnable

LOWEST = float(np.finfo("f4").min)
MASKS = ("none", "padding", "causal", "window", "filled", "by head", "product", "clamped", "safe")


def mask_scores(net, random, kind, scores, shape):
    batch, heads, count, length = shape
    age = np.arange(length - count, length)[:, None] - np.arange(length)
    # The second sequence is all padding at its start, so that some queries see no key.
    is_token = np.arange(length) >= np.array([0, length // 2])[:batch, None, None, None]
    seen = net("And", age >= 0, net.input(is_token))
    if kind == "padding":
        return net("Add", scores, net("Where", net.input(is_token), 0.0, LOWEST))
    if kind == "causal":
        return net("Add", net("Where", seen, 0.0, LOWEST), scores)
    if kind == "window":
        return net("Where", (age < 0) | (age > 20), LOWEST, scores)
    if kind == "filled":
        return net("Where", seen, scores, -3.0)
    if kind == "by head":
        return net("Sub", scores, net.input(random.standard_normal((heads, count, length), "f4")))
    if kind == "product":
        return net("Mul", net("Add", scores, 1.0), net("Cast", seen, to=1))
    if kind == "clamped":
        return net("Max", net("Add", scores, net("Where", seen, 0.0, -np.inf)), LOWEST)
    return net("Add", scores, net("Where", seen, 0.0, -np.inf)) if kind == "safe" else scores


def attend(net, random, mask, count, length):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    batch, shared, group = pick(1, 2), pick(1, 2), pick(1, 1, 3)
    is_folded = pick(False, False, True)
    depth, width = pick((16, 16), (64, 32), (32, 144), (5, 7))

    def heads(heads, tokens, features):
        order = pick([0, 1, 2, 3], [0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 3, 2])
        shape = np.array([batch, heads, tokens, features])[order]
        return net("Transpose", net.input(random.standard_normal(shape, "f4")), perm=order)

    def repeated(x, features):
        x = net("Expand", net("Unsqueeze", x, [2]), [batch, shared, group, length, features])
        return net("Reshape", x, [batch, shared * group, length, features])

    keys, values = (repeated(heads(shared, length, n), n) for n in (depth, width))
    keys = net("Mul", net("Transpose", keys, perm=[0, 1, 3, 2]), 0.75)
    queries, shape = heads(shared * group, count, depth), (batch, shared * group, count, length)

    def folded(x, *matrix):
        """As for `torch.bmm`, with the heads in the batch."""
        return net("Reshape", x, [-1, *matrix]) if is_folded else x

    scores = net("MatMul", folded(queries, count, depth), folded(keys, depth, length))
    scores = net("Div", scores, 2.0)
    if pick(0, 0, 0, 1):
        scores = net("Mul", net("Tanh", net("Div", scores, 4.0)), 4.0)
    scores = mask_scores(net, random, mask, net("Reshape", scores, shape), shape)
    weights = net("Softmax", pick(scores, folded(scores, count, length)), axis=-1)
    if mask == "safe":
        weights = net("Where", net("IsNaN", weights), 0.0, weights)
    y = net("MatMul", folded(weights, count, length), folded(values, length, width))
    y = net("Reshape", y, [*shape[:3], width])
    return pick(y, y, net("Relu", y), net("Transpose", y, perm=[0, 1, 3, 2]))


@pytest.fixture(scope="module")
def case(scale):
    net, random = Net(), np.random.default_rng(0)
    for number, mask in enumerate(MASKS * scale):
        few, many = random.integers(1, 3), (9, 17, 40, 55, 133)[number % 5]
        for count in (int(few), many):
            length = count + int(random.integers(0, 300))
            net.output(
                f"{mask} {number}, {count} of {length}", attend(net, random, mask, count, length)
            )
    q, k, v = (net.input(random.standard_normal(x, "f4")) for x in ((530, 8), (8, 600), (600, 250)))
    net.output("keys beyond the cache", net("MatMul", net("Softmax", net("MatMul", q, k)), v))
    session = onnxruntime.InferenceSession(net.model.SerializeToString())
    return net, dict(zip(net.outputs, session.run(None, net.sample), strict=True))


@pytest.mark.parametrize("name", [x for x in FLOAT_SETS if x not in ("rvv", "dsp", "helium")])
def test_each_attention_is_one_step_and_right(workspace, case, name):
    net, expected = case
    outputs = net.run(workspace, target=runnable(name, threads=1 + (name == "avx2")))
    for label, values in expected.items():
        np.testing.assert_allclose(outputs[label], values, rtol=0, atol=2e-5, err_msg=label)
    [graph] = workspace.folder("tile").glob("passes/*attention.txt")
    assert graph.read_text().count("= attention(") == len(expected)


def test_the_standard_operator_needs_no_mask_of_its_own(workspace):
    """Its definition searches the whole mask for the queries that see no key."""
    net, random = Net(), np.random.default_rng(0)
    parts = (net.input(random.standard_normal((1, n, 12, 16), "f4")) for n in (4, 2, 2))
    is_token = net("Expand", net.input(np.arange(12) > 2), [12, 12])
    net.output("y", net("Attention", *parts, is_token, is_causal=1))
    model = model_of(net.nodes, net.sample, net.outputs, net.weights, opset=24)
    np.savez(workspace.root / "sample.npz", **net.sample)
    workspace.project(model=model, run={"inputs": "../sample.npz", "repeat": 1})
    workspace.doit()
    [expected] = ReferenceEvaluator(model).run(None, net.sample)
    assert not expected[:, :, :3].any()
    np.testing.assert_allclose(
        np.load(workspace.folder("run") / "outputs.npz")["y"], expected, atol=1e-5
    )
    assert "reduce" not in (workspace.folder("tile") / "program.txt").read_text()


def test_memory_is_linear_in_the_tokens(workspace):
    """The model itself writes out a mask for each pair of tokens."""

    def ram(tokens):
        net = Net()
        x, time = net.input(np.ones((2, tokens, 8), "f4")), net.input(np.arange(tokens))
        mask = net("Where", net("Less", net("Unsqueeze", time, [1]), time), LOWEST, 0.0)
        for _ in range(2):
            scores = net("Add", net("MatMul", x, net("Transpose", x, perm=[0, 2, 1])), mask)
            x = net("MatMul", net("Softmax", scores, axis=-1), x)
        net.output("y", x)
        net.write(workspace, stages=["ingest", "optimize", "tile", "allocate"])
        workspace.doit()
        return workspace.results()[0]["memory"]["ram"]["used_bytes"]

    assert ram(8192) < 4.1 * ram(2048)


@pytest.mark.parametrize("length", [9, 200_000])
def test_threads_do_not_divide_the_softmax_of_a_vector(workspace, length):
    net, x = Net(), np.random.default_rng(0).standard_normal(length, "f4")
    net.output("y", net("Softmax", net.input(x)))
    y = net.run(workspace, target={"base": "host", "threads": 2})["y"]
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(), rtol=1e-5)
