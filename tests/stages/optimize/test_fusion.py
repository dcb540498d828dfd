"""A quantized layer with a long tail is one step, in a small stack."""

import json
import re

import numpy as np
import onnx
import pytest
from onnx import helper

from benchmarks import direct
from nnmake.ir import files
from nnmake.ir.graph import Graph
from nnmake.job import Job
from nnmake.passes.fusion import fuse
from nnmake.stages.ingest.translate import translate
from nnmake.stages.quantize.tables import tabulate
from tests.stages.ingest.models import assert_same, model_of, parsed, reference


def test_a_product_with_bias_and_gelu_is_one_step(workspace):
    """The first product of a ConvNeXt-Base block, as onnxruntime quantizes it."""
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Add", ["bias", "product"], ["sum"]),
        helper.make_node("Div", ["sum", "root"], ["scaled"]),
        helper.make_node("Erf", ["scaled"], ["erf"]),
        helper.make_node("Add", ["erf", "one"], ["gate"]),
        helper.make_node("Mul", ["sum", "gate"], ["gated"]),
        helper.make_node("Mul", ["gated", "half"], ["y"]),
    ]
    normal = np.random.default_rng(0).normal
    sample = {"x": normal(size=(1, 56, 56, 128)).astype("f4")}
    weights = {"w": normal(0, 0.1, (128, 512)).astype("f4"), "bias": normal(size=512).astype("f4")}
    weights |= {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    model = model_of(nodes, sample, [], weights, opset=17)
    model.graph.output.append(helper.make_tensor_value_info("y", 1, (1, 56, 56, 512)))

    class Samples(CalibrationDataReader):
        left = iter([sample])

        def get_next(self):
            return next(self.left, None)

    quantize_static(model, path := workspace.root / "net.onnx", Samples())
    np.savez(workspace.root / "x.npz", **sample)
    run = {"inputs": "../x.npz", "repeat": 1}
    workspace.project(model=path, target={"base": "host", "stack": "32KB"}, run=run)
    workspace.doit()

    steps = json.loads((workspace.folder("build") / "manifest.json").read_text())["steps"]
    assert [step["macs"] for step in steps if step["macs"]] == [56 * 56 * 128 * 512]
    graph = files.load(Graph, Job({}, {"quantize": workspace.folder("quantize")}, workspace.root))
    assert [node.op.kind for node in graph.nodes] == ["elementwise", "matmul", "elementwise"]
    assert graph.nodes[1].epilogue.op == "lookup"
    assert workspace.results()[0]["quantization"]["float_layers"] == 0
    quantized = onnx.load(path)
    quantized.graph.output.add(name="product")
    scales = {x.name: onnx.numpy_helper.to_array(x) for x in quantized.graph.initializer}
    expected = reference(quantized, sample)
    with np.load(workspace.folder("run") / "outputs.npz") as outputs:
        steps = np.abs(np.rint((outputs["y"] - expected["y"]) / scales["y_scale"]))
    # onnxruntime sums in float, so at a tie its CPU decides, and the tail magnifies that.
    is_tie = np.abs(expected["product"] / scales["product_scale"] % 1 - 0.5) < 1e-4
    assert steps[~is_tie].max() <= 2
    assert (steps > 0).mean() < 1e-4

    workspace.project(model=path, target={"base": "host", "stack": 16}, run=run)
    assert re.search(r"is 16 bytes, but net_run > .*\w+_step.* takes \d+", workspace.refuses())


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_an_activation_between_bytes_is_a_table(dtype):
    model = parsed(f"""net ({dtype}[256] q) => ({dtype}[256] r)
            <float a = {{0.0513}}, float b = {{0.0079}}, float c = {{0.0291}},
             {dtype} z = {{100}}> {{
        x = DequantizeLinear (q, a, z)
        gate = Sigmoid (x)
        rounded = QuantizeLinear (gate, b, z)
        seen = DequantizeLinear (rounded, b, z)
        y = Mul (x, seen)
        r = QuantizeLinear (y, c, z)
    }}""")
    graph, sample = translate(model, {}).graph, {"q": np.arange(256).astype(dtype)}
    (node,) = tabulate(fuse(graph)).nodes
    assert node.epilogue.op == "lookup"
    assert all(part.dtype != "float32" for part in node.epilogue.walk())
    assert_same(direct.compute([graph], [sample])[0], reference(model, sample))


@pytest.mark.parametrize(("divisor", "is_table"), [(8, False), (7, True)])
def test_a_factor_that_only_leads_to_the_next_grid_needs_no_table(divisor, is_table):
    model = parsed(f"""net (uint8[256] q) => (uint8[256] r)
            <float a = {{0.76}}, float b = {{0.095}}, float d = {{{divisor}}}, uint8 z = {{176}}> {{
        x = DequantizeLinear (q, a, z)
        y = Div (x, d)
        r = QuantizeLinear (y, b, z)
    }}""")
    graph, sample = tabulate(fuse(translate(model, {}).graph)), {"q": np.arange(256, dtype="u1")}
    assert [node.epilogue.op for node in graph.nodes] == ["lookup" if is_table else "load"]
    assert_same(direct.compute([graph], [sample])[0], reference(model, sample))


def test_a_relu_after_a_dequantize_keeps_the_next_layer_integer(workspace):
    """As PyTorch exports a model that was trained with quantization."""
    model = parsed("""net (int8[3, 2] q) => (float[3, 2] y)
            <float s = {0.5}, int8 z = {-3}, int8[2, 2] integers = {1, -2, 3, 4}> {
        x = DequantizeLinear (q, s, z)
        positive = Relu (x)
        w = DequantizeLinear (integers, s)
        y = MatMul (positive, w)
    }""")
    np.save(workspace.root / "q.npy", np.int8([[-128, -4], [-3, -2], [5, 127]]))
    run = {"inputs": "../q.npy", "repeat": 1}
    workspace.project(model=model, run=run, sweep={"target.fpu": [True, False]})
    workspace.doit()
    for result in workspace.results():
        assert result["quantization"]["integer_layers"] == 1
        assert result["outputs"]["y"]["max_error"] == 0
