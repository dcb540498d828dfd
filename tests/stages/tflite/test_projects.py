"""TFLite files through `doit`. A build in integers that is not TFLite Micro's to the bit fails."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnmake.kernels.sets import FUSED, KERNEL_SETS
from nnmake.runtime import Model
from nnmake.stages.reference.interpreter import open_micro
from nnmake.tflite.file import TfliteFile
from tests.stages.kernels.nets import TARGETS, runnable
from tests.stages.run.networks import needs
from tests.stages.tflite.cases import CASES, I8, I16, Maker, model_of
from tests.stages.tflite.files import Sub, T, op, write

ARM, RISCV = needs("qemu-system-arm"), needs("qemu-system-riscv32")
# These have floats or subgraphs, or only LiteRT computes them.
APART = [
    "conversions",
    "variable",
    "branches",
    "loop",
    "space_to_batch",
    "div",
    "tile",
    "gelu",
    "uint8",
]
LAYERS = (
    "conv_2d-int8",
    "depthwise_conv_2d-int8",
    "fully_connected-int8",
    "add-int8",
    "softmax-int8",
)


def side_by_side(path, names):
    """One model of these cases, each with inputs and outputs of its own."""
    parts = [CASES[name][1](Maker(CASES[name][0], seed)) for seed, name in enumerate(names)]
    subs = [Sub(part if isinstance(part, list) else [part]) for part in parts]
    steps = [step for sub in subs for step in sub.steps]
    return write(path, Sub(steps, outputs=[x for sub in subs for x in sub.outputs]))


def cases(*dtypes):
    return [x for x in CASES if CASES[x][0] in dtypes and not any(word in x for word in APART)]


def is_exact(result):
    return bool(result["outputs"]) and not any(x["max_error"] for x in result["outputs"].values())


@pytest.mark.parametrize("target", ["host", "npu-64"])
def test_every_integer_operator_gives_the_bits(workspace, target):
    model = side_by_side(workspace.root / "net.tflite", cases("int8", "int16"))
    workspace.project(model=model, target=target, run={"repeat": 1})
    assert "TFLite Micro on" in workspace.doit().stdout
    assert is_exact(workspace.results()[0])


@pytest.mark.parametrize(
    "target",
    [
        *(pytest.param(f"cortex-{x}", marks=ARM) for x in ("m0plus", "m3", "m33", "m7", "m55")),
        pytest.param({"base": "cortex-m4", "optimize_for": "size"}, marks=ARM, id="small"),
        *(pytest.param(name, marks=RISCV) for name in ("riscv32", "portable-c")),
    ],
)
def test_each_microcontroller_gives_the_bits(workspace, target):
    workspace.project(model=side_by_side(workspace.root / "net.tflite", LAYERS), target=target)
    workspace.doit()
    assert is_exact(result := workspace.results()[0])
    assert 0 < result["stack_used_bytes"] <= result["stack_bytes"]


@pytest.mark.parametrize("name", [x for x in TARGETS if KERNEL_SETS[x].has(FUSED)])
def test_a_kernel_that_rescales_in_its_registers_gives_the_bits(workspace, name):
    m, steps = Maker(I8, 0), []
    layers = [(64, 48, 1, 1), (3, 32, 3, 2), (24, 0, 3, 1), (32, 0, 5, 2)]
    for activation, (inputs, outputs, size, stride) in enumerate(layers):
        x = m.x(1, 24, 26, inputs)
        y = m.x(1, 24 // stride, 26 // stride, outputs or inputs, span=24)
        w = m.weights(outputs or 1, size, size, inputs, axis=0 if outputs else 3)
        kind = ("CONV_2D", "Conv2D") if outputs else ("DEPTHWISE_CONV_2D", "DepthwiseConv2D")
        fields = {"strideH": stride, "strideW": stride, "fusedActivationFunction": activation}
        fields |= {} if outputs else {"depthMultiplier": 1}
        steps.append(op(kind[0], [x, w, m.bias(y.shape[3], x, w)], y, kind[1], **fields))
    results = [step.outputs[0] for step in steps]
    model = write(workspace.root / "net.tflite", Sub(steps, outputs=results))
    workspace.project(model=model, target=runnable(name), run={"repeat": 1})
    assert "TFLite Micro on" in workspace.doit().stdout
    assert is_exact(workspace.results()[0])
    assert "rescale(" not in (workspace.folder("tile") / "program.txt").read_text()


@pytest.mark.parametrize("fpu", [True, False])
def test_float_ports_round_as_tflite_does(workspace, fpu):
    x, q, y = T((8, 64)), T((8, 64), I8, 2.0**-4, 3), T((8, 64))
    model = write(workspace.root / "net.tflite", [op("QUANTIZE", [x], q), op("DEQUANTIZE", [q], y)])
    np.save(workspace.root / "x.npy", np.arange(-256, 256, dtype="f4").reshape(8, 64) / 32)
    run = {"inputs": "../x.npy", "repeat": 1}
    workspace.project(model=model, target={"base": "host", "fpu": fpu}, run=run)
    workspace.doit()
    assert is_exact(workspace.results()[0])


def test_variables_are_state_that_a_session_keeps(workspace):
    path, maker = model_of(workspace.root / "net.tflite", "variable-int8", 0)
    workspace.project(model=path, run={"repeat": 1})
    workspace.doit()
    model = Model(workspace.folder("build"))
    assert [len(ports) for ports in (model.inputs, model.outputs)] == [1, 1]
    assert model.outputs[0].scale == model.inputs[0].scale > 0
    session, reference = model.session(), open_micro(path.read_bytes(), 1 << 16, [])
    for x in maker.values((5, 1, 4), I8):
        assert_array_equal(*session(x).values(), *reference([x]))


def test_a_model_is_cut_at_both_ends_and_takes_bytes(workspace):
    maker = Maker(I8, 0)
    x, a, b, y = (maker.x(1, 4, 4, 3, name=name) for name in "xaby")
    steps = [op("ABS", [x], a), op("RELU", [a], b), op("STABLEHLO_ABS", [b], y)]
    path = write(workspace.root / "net.tflite", steps)
    said = workspace.refuses("inspect", path)
    assert "TFLite" in said
    assert "model.outputs: ['b']" in said
    cut = {
        "inputs": ["a"],
        "outputs": ["b"],
        "preprocess": {"a": {"scale": 0.02, "mean": [1, 2, 3]}},
    }
    workspace.project(model={"path": path, **cut}, run={"repeat": 1})
    assert "TFLite Micro on" in workspace.doit().stdout
    assert is_exact(workspace.results()[0])


def test_a_bias_that_tflite_micro_misreads_does_not_fail_the_build(workspace):
    maker = Maker(I16, 0)
    x, w = maker.x(1, 4, 4, 3), maker.weights(1, 2, 2, 3, axis=3)
    inputs, fields = [x, w, maker.bias(3, x, w, wide=False)], {"strideH": 1, "strideW": 1}
    step = op("DEPTHWISE_CONV_2D", inputs, maker.x(1, 4, 4, 3), "DepthwiseConv2D", **fields)
    workspace.project(model=write(workspace.root / "net.tflite", step), run={"repeat": 1})
    assert "TFLite Micro on" not in workspace.doit().stdout


def test_without_the_extra_a_build_says_that_it_is_unchecked(workspace):
    site = workspace.root / "site"
    site.mkdir()
    hidden = "import sys\nsys.modules.update(tflite_micro=None, ai_edge_litert=None)\n"
    (site / "sitecustomize.py").write_text(hidden)
    workspace.environment["PYTHONPATH"] = str(site)
    path, _ = model_of(workspace.root / "net.tflite", "softmax-int8", 0)
    workspace.project(model=path, run={"repeat": 1})
    assert "pip install 'nnmake[tflite]'" in workspace.doit().stdout
    assert workspace.results()[0]["unchecked"]


@pytest.mark.parametrize("name", ["keyword_scrambled_8bit", "trained_lstm_int8"])
def test_a_trained_model_with_state_gives_the_bits_over_a_sequence(workspace, corpus, name):
    path = corpus / "models" / "tflite" / f"{name}.tflite"
    main = TfliteFile(path.read_bytes()).subgraph(0)
    x = main.tensor(main.inputs[0])
    np.save(workspace.root / "x.npy", Maker(I8, 0).values((50, *x.shape), x.dtype))
    workspace.project(model=path, run={"inputs": "../x.npy", "repeat": 1})
    workspace.doit()
    assert is_exact(workspace.results()[0])


@ARM
def test_keyword_spotting_fits_seven_kilobytes(workspace, corpus):
    target = {"base": "cortex-m4", "optimize_for": "size", "memory": {"ram": {"size": "7KB"}}}
    workspace.project(model=corpus / "models" / "tflite" / "kws_ref_model.tflite", target=target)
    workspace.doit()
    assert is_exact(workspace.results()[0])


def test_the_reference_of_a_hybrid_model_rounds_no_activation(workspace):
    random = np.random.default_rng(0)
    codes, scales = random.integers(-127, 127, (6, 40), "i1"), random.random(6, "f4")
    weights = T((6, 40), "int8", scales, data=codes)
    step = op("FULLY_CONNECTED", [T((1, 40)), weights, None], T((1, 6), name="y"), "FullyConnected")
    np.save(workspace.root / "x.npy", x := random.normal(size=(1, 40)).astype("f4"))
    model = write(workspace.root / "net.tflite", step)
    workspace.project(model=model, run={"inputs": "../x.npy"})
    workspace.doit("net:host:reference")
    y = np.load(workspace.root / "build/net/host/reference/outputs.npz")["y"]
    np.testing.assert_allclose(y, x @ (codes.T * scales), rtol=1e-4)
