"""A pointwise convolution goes before the resize that enlarges its input, where it may."""

import numpy as np
import pytest
from onnx import numpy_helper

from nnmake.ir.primitives import Conv
from nnmake.stages.ingest.translate import translate
from nnmake.stages.optimize.stage import PASSES
from tests.stages.ingest.models import assert_same, parsed, reference

LINEAR = 'Resize <mode = "linear"> (a, "", "", size)'
SMALL, LARGE = (19, 16), (41, 37)


def resized(resize, outputs=8, window="", after="Add (c, skip)"):
    model = parsed(f"""net (float[2, 3, 19, 16] x, float[2, {outputs}, 41, 37] skip) => (float y)
            <int64[4] size = {{2, 16, 41, 37}}, float[8] box = {{0, 0, -1, 0, 1, 1, 1, 1}}> {{
        a = Conv (x, first)
        b = {resize}
        c = Conv {window} (b, second, bias)
        d = {after}
        y = Relu (d)
    }}""")
    model.graph.output[0].ClearField("type")
    random = np.random.default_rng(0)
    taps = (3, 3) if "pads" in window else (1, 1)
    shapes = {"first": (16, 3, 1, 1), "second": (outputs, 16 // (1 + ("group" in window)), *taps)}
    for name, shape in (shapes | {"bias": (outputs,)}).items():
        values = random.normal(0, 0.3, shape).astype("f4")
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    inputs = {"x": (2, 3, *SMALL), "skip": (2, outputs, *LARGE)}
    return model, {name: random.normal(size=shape).astype("f4") for name, shape in inputs.items()}


@pytest.mark.parametrize(
    ("keys", "pixels"),
    [
        ({"resize": LINEAR}, SMALL),
        ({"resize": LINEAR.replace("linear", "cubic"), "window": "<group = 2>"}, SMALL),
        ({"resize": LINEAR, "after": "Mul (c, c)"}, SMALL),
        ({"resize": LINEAR, "outputs": 24}, LARGE),
        ({"resize": LINEAR, "window": "<pads = [1, 1, 1, 1]>"}, LARGE),
        ({"resize": LINEAR, "outputs": 16, "after": "Add (c, b)"}, LARGE),
        (
            {
                "resize": 'Resize <mode = "linear", extrapolation_value = 2.0, '
                'coordinate_transformation_mode = "tf_crop_and_resize"> (a, box, "", size)'
            },
            LARGE,
        ),
    ],
)
def test_the_convolution_takes_the_fewest_pixels_that_give_its_answer(keys, pixels):
    model, sample = resized(**keys)
    graph = translate(model, {}).graph
    for each in PASSES:
        graph = each.rewrite(graph)
    last = [node for node in graph.nodes if isinstance(node.op, Conv)][-1]
    assert last.output.shape[1:3] == pixels
    assert_same(graph.evaluate(sample), reference(model, sample))
