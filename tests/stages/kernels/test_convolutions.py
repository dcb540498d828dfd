"""Every kernel set against onnxruntime, and against each other to the bit."""

import ctypes
import json
import os
import platform
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from nnmake.kernels.sets import FUSED, KERNEL_SETS
from tests.stages.kernels.layers import Layer, layers, model_of
from tests.stages.kernels.nets import TARGETS, can_run, runnable

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

SAME = (1, 1, 1, 1)

# Several passes, bands and panels, which small random layers never reach.
LARGE = [
    layer
    for dtype in ("float32", "int8")
    for layer in (
        Layer(1200, 80, (3, 5), ending="residual", dtype=dtype),
        Layer(300, 72, (9, 10), (3, 3), pads=SAME, ending="residual", dtype=dtype),
        Layer(32, 32, (45, 50), (3, 3), pads=SAME, ending="relu", dtype=dtype),
        Layer(3, 16, (70, 90), (7, 7), (2, 2), pads=(3, 3, 3, 3), ending="relu", dtype=dtype),
        Layer(40, 40, (31, 60), (3, 3), (2, 2), pads=SAME, groups=40, ending="clip", dtype=dtype),
        Layer(24, 24, (6, 7), (3, 3), pads=SAME, groups=24, ending="offset", dtype=dtype),
        Layer(
            20, 20, (9, 31), (7, 7), pads=(3, 3, 3, 2), groups=20, ending="residual", dtype=dtype
        ),
        Layer(48, 48, (13, 27), (5, 5), (2, 2), pads=(1, 2, 2, 1), groups=48, dtype=dtype),
        Layer(36, 36, (11, 13), (3, 3), pads=SAME, groups=36, ending="sigmoid", dtype=dtype),
        Layer(520, 33, (1, 1), dtype=dtype),
        Layer(67, 1, (9, 21), (2, 3), (1, 2), pads=SAME, ending="sigmoid", dtype=dtype),
        Layer(256, 4, (13, 5), groups=2, ending="residual", dtype=dtype),
        Layer(8, 80, (3, 4), ending="scaled", dtype=dtype),
        Layer(8, 32, (3, 4), ending="late relu", dtype=dtype),
        Layer(8, 8, (21, 19), (3, 3), pads=SAME, groups=8, ending="relu", dtype=dtype),
        Layer(12, 88, (23, 19), ending="residual", dtype=dtype),
        Layer(24, 7, (27, 29), (3, 1), dilation=(2, 1), ending="sigmoid", dtype=dtype),
        Layer(20, 40, (21, 18), (3, 3), pads=SAME, ending="residual", dtype=dtype),
        Layer(96, 48, (7, 7), (3, 3), pads=SAME, ending="sigmoid", dtype=dtype),
        Layer(32, 48, (7, 530), (3, 3), pads=SAME, ending="residual", dtype=dtype),
    )
]

LARGE += [
    Layer(n, 40, (7, 2), dtype="int8", peak=peak) for n, peak in ((96, 127), (192, 40), (2400, 1))
]
LARGE += [
    # Long windows in a specialized kernel, whose rows end in smaller tiles.
    Layer(96, 64, (19, 19), ending="residual"),
    Layer(1600, 40, (86, 1), ending="sigmoid"),
    # Depthwise layers in groups of channels, along one axis and dilated.
    Layer(96, 96, (70, 1), (15, 1), pads=(7, 0, 7, 0), groups=96, ending="relu"),
    Layer(80, 80, (9, 11), (3, 3), dilation=(2, 3), pads=(2, 3, 2, 3), groups=80, dtype="int8"),
    # A few pixels take several panels at once.
    Layer(90, 72, (3, 1), ending="residual"),
    Layer(30, 64, (2, 3), (2, 2), ending="sigmoid"),
    Layer(100, 152, (1, 1), ending="residual"),
    Layer(30, 128, (2, 2), (2, 2), ending="sigmoid"),
    Layer(17, 17, (9, 40), (4, 4), pads=(1, 3, 2, 0), groups=17, dtype="uint8"),
]


@pytest.fixture(scope="module")
def case(scale):
    """Hypothesis draws the layers. They are built together, since a build costs far more."""
    drawn = []

    @settings(
        max_examples=9 * scale,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(layers(), min_size=6, max_size=6))
    def draw(some):
        drawn.extend(some)

    draw()
    chosen = [*LARGE, *dict.fromkeys(drawn)]
    model, sample = model_of(chosen)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, sample)
    return chosen, model, sample, expected


@pytest.fixture(scope="module")
def project(case, new_workspace):
    _, model, sample, _ = case
    workspace = new_workspace()
    np.savez(workspace.root / "sample.npz", **sample)

    def write(target):
        run = {"inputs": "../sample.npz", "repeat": 1}
        workspace.project(model=model, target=target, run=run)
        return workspace

    return write


def outputs_of(workspace):
    workspace.doit()
    return list(np.load(workspace.folder("run") / "outputs.npz").values())


@pytest.fixture(scope="module")
def portable(project):
    return outputs_of(project(TARGETS["portable"]))


def check(case, outputs, portable):
    chosen, _, _, expected = case
    for layer, ours, theirs, plain in zip(chosen, outputs, expected, portable, strict=True):
        ours = ours.reshape(theirs.shape)
        if layer.dtype == "float32":
            assert np.abs(ours - theirs).max() <= 1e-4 * max(np.abs(theirs).max(), 1), layer
        else:
            # onnxruntime sums in float here, which now and then rounds to the next step.
            steps = np.abs(ours.astype(int) - theirs)
            assert steps.max() <= 1, layer
            assert steps.sum() <= 1 + steps.size // 100, layer
            assert (ours == plain.reshape(ours.shape)).all(), layer


def built(workspace, name):
    workspace.doit("net:*:build")
    paths = workspace.root.glob("build/net/*/build/manifest.json")
    manifests = {path.parent: json.loads(path.read_text()) for path in paths}
    [(folder, manifest)] = (x for x in manifests.items() if x[1]["kernels"] == name)
    assert "warning:" not in (folder / "report.txt").read_text()
    return folder, manifest


@pytest.mark.parametrize("name", TARGETS)
def test_a_kernel_set_computes_every_layer(case, project, portable, name):
    workspace = project(TARGETS[name])
    built(workspace, name)
    if not can_run(name):
        pytest.skip(f"the {name} kernels compile, but neither this CPU nor QEMU runs them")
    check(case, outputs_of(workspace), portable)


@pytest.mark.parametrize("name", [x for x in TARGETS if KERNEL_SETS[x].has(FUSED)])
def test_without_an_fpu_a_kernel_rounds_in_its_registers(workspace, name):
    chosen = [
        Layer(64, 48, (5, 7), ending="clip", dtype="int8"),
        Layer(3, 32, (20, 21), (3, 3), (2, 2), ending="relu", dtype="uint8"),
        Layer(24, 24, (17, 19), (3, 3), pads=SAME, groups=24, dtype="int8"),
    ]
    model, sample = model_of(chosen)
    np.savez(workspace.root / "sample.npz", **sample)

    def outputs(target):
        run = {"inputs": "../sample.npz", "repeat": 1}
        workspace.project(model=model, target=target | {"fpu": False}, run=run)
        return outputs_of(workspace)

    ours = outputs(runnable(name))
    assert "requantize(" not in (workspace.folder("tile") / "program.txt").read_text()
    np.testing.assert_equal(ours, outputs(TARGETS["portable"]))


def call_library(folder, manifest, flags, sample, scratch):
    """Builds the sources with gcc, as a user's own build would, and calls the result."""
    command = ["gcc", "-std=c11", "-shared", "-fPIC", *flags, *manifest["sources"]]
    compiled = subprocess.run(
        [*command, "-o", scratch / "net.so"], cwd=folder, capture_output=True, text=True
    )
    assert compiled.returncode == 0, compiled.stderr[:3000]
    room = np.zeros(manifest["pools"]["ram"]["size"] + 64, np.uint8)
    ram = room[-room.ctypes.data % 64 :]

    def view(port):
        return np.ndarray(port["shape"], port["dtype"], ram, port["offset"])

    for port in manifest["inputs"]:
        view(port)[...] = sample[port["name"]]
    context = (ctypes.c_void_p * 16)()
    context[list(manifest["pools"]).index("ram")] = ram.ctypes.data
    assert ctypes.CDLL(str(scratch / "net.so")).net_run(context) == 0
    return list(map(view, manifest["outputs"]))


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_gcc_builds_the_same_sources_without_a_warning(case, project, portable, tmp_path):
    name = "neon" if platform.machine() == "aarch64" else "avx2"
    name = "avx512_vnni" if can_run("avx512_vnni") else name
    folder, manifest = built(project(TARGETS[name]), name)
    features = [f"-m{feature}" for feature in manifest["target"]["features"]]
    machine = ["-march=armv8.2-a+dotprod"] if name == "neon" else features
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", *machine]
    check(case, call_library(folder, manifest, flags, case[2], tmp_path), portable)
