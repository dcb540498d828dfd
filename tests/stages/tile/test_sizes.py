"""One program serves every allowed size: random networks, at random sizes."""

import subprocess

import numpy as np
import onnx
import pytest

from nnmake.ir.expr import literal, load
from nnmake.ir.primitives import MatMul, Reduce, Softmax, Window
from nnmake.ir.size import Dim, largest, smallest
from nnmake.ir.sizes import at
from nnmake.kernels.sets import KERNEL_SETS
from nnmake.kernels.sources import sources_of, write_kernels
from nnmake.runtime import Model
from nnmake.stages.build.description import describe, write_weights
from nnmake.stages.build.sources import as_library, kernels_called, write_c
from nnmake.stages.tile.draft import Draft
from nnmake.stages.tile.fit.search import fit
from tests.stages.ingest.models import reference
from tests.stages.kernels.nets import Net
from tests.stages.run.networks import needs
from tests.stages.tile.graphs import HOST, Network, machine, memory, planned


class Varying(Network):
    def window(self, x):
        size = [min(self.pick(1, 2, 3, 4), smallest(extent)) for extent in x.shape[1:3]]
        before, after = (tuple(self.pick(0, n // 2, n - 1) for n in size) for _ in range(2))
        return Window(tuple(size), (self.pick(1, 1, 2, 3), self.pick(1, 2)), (1, 1), before, after)

    def mean(self, x):
        return self.apply(Reduce("add", (1, 2)), x, scale=4 / largest(x.shape[1] * x.shape[2]))

    def cropped(self, x):
        b, (_, height, width, _) = self.builder, x.shape
        return self.pick(
            b.part(x, 1, height - 1, height, -1),
            b.part(x, 2, 0, (width + 1) // 2, 2),
            b.part(x, 1, height // 3, height - height // 3),
            b.transpose(x, (0, 2, 1, 3)),
        )

    def resized(self, x, axis, factor):
        """Attends along the width in floats, and else repeats each row."""
        b, (n, height, width, channels) = self.builder, x.shape
        if self.dtype == "float32" and axis == 2:
            products = b.apply(MatMul(), x, b.transpose(x, (0, 1, 3, 2)))
            scores = b.map(
                load(products) / load(b.size(width)).cast("float32") * literal(1e-4, "float32")
            )
            return b.apply(MatMul(), b.apply(Softmax(3), scores), x)
        twice = b.broadcast(b.reshape(x, (n, height, 1, -1)), (n, height, 2, width * channels))
        return b.reshape(twice, (n, 2 * height, width, channels))


def varying_graph(seed, dtype):
    random = np.random.default_rng(seed)

    def extent(name, most):
        step, low = random.choice([1, 1, 2, 8]).item(), random.choice([1, 3, 8, 16]).item()
        return Dim(name, low, low + most, step, low + step).size if random.random() < 0.8 else 9

    batch = Dim("n", 1, 3).size if seed % 3 == 0 else 1
    shape = batch, extent("h", 40), extent("w", 40), 2 + seed % 3
    network = Varying(seed, dtype, shape, planar=seed % 4 == 0)
    maps = [network.same(network.image, network.pick(4, 16, 64))]
    for _ in range(random.integers(2, 7)):
        maps.append(network.block(maps[-1], maps))
    last = maps[-1]
    ending = network.pick(last, network.mean(last), network.builder.transpose(last, (0, 3, 1, 2)))
    return network.finish(ending, *network.pick((), (), (network.pick(*maps),)))


# The caller's buffers have their real size, so the sanitizer sees any access beyond it.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "net.h"
#define EACH_OUTPUT(DO) OUTPUTS
#define BYTES(port) (size_t)net_##port##_shape(&sizes, 0) * sizeof(net_##port##_type)
#define RESERVE(n) context.outputs[n] = malloc(BYTES(output_##n));
#define WRITE(n) fwrite(context.outputs[n], 1, BYTES(output_##n), stdout);

int main(void) {
  net_sizes sizes;
  net_context context = {.sizes = &sizes};
  if (posix_memalign(&context.ram, NET_RAM_ALIGNMENT, NET_RAM_SIZE + !NET_RAM_SIZE)) return 2;
  while (fread(&sizes, sizeof sizes, 1, stdin)) {
    if (!net_allows(&sizes)) {
      if (net_run(&context) != NET_BAD_SIZE) return 3;
      continue;
    }
    void *const input = malloc(BYTES(input_0));
    if (fread(input, 1, BYTES(input_0), stdin) != BYTES(input_0)) return 2;
    memset(context.ram, 0xff, NET_RAM_SIZE);
    context.inputs[0] = input;
    EACH_OUTPUT(RESERVE)
    if (net_run(&context)) return 4;
    EACH_OUTPUT(WRITE)
  }
  fflush(stdout);
  _Exit(0);
}
"""
CHECKS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-ffp-contract=off"]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Links a program to the driver. The kernels are compiled once for all programs."""
    kept = tmp_path_factory.mktemp("kernels")
    gcc = ["gcc", *CHECKS, "-march=native", "-I."]

    def link(program, plan, folder):
        common = describe("net", program, plan, write_weights(plan, folder))
        sources = write_c(as_library(common, program, HOST), program, plan, folder)
        write_kernels(KERNEL_SETS[program.kernels], HOST["features"], folder / "kernels")
        for source in sources_of(kernels_called(program), folder / "kernels"):
            if not (unit := kept / f"{source.stem}.o").exists():
                subprocess.run([*gcc, "-c", source, "-o", unit], cwd=folder, check=True)
            sources.append(unit)
        outputs = " ".join(f"DO({n})" for n in range(len(program.outputs)))
        (folder / "main.c").write_text(DRIVER.replace("OUTPUTS", outputs))
        subprocess.run([*gcc, "main.c", *sources, "-o", "main"], cwd=folder, check=True)
        return folder / "main"

    return link


def allowed_sizes(graph, random):
    for pick in (min, max, random.choice, random.choice, random.choice):
        yield {d.name: int(pick(range(d.min, d.max + 1, d.step))) for d in graph.dims}


@needs("gcc")
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_random_networks_at_random_sizes_under_the_sanitizers(dtype, sanitized, tmp_path, scale):
    for seed in range(5 * scale):
        graph, random = varying_graph(seed, dtype), np.random.default_rng(seed)
        if not graph.dims:
            continue
        draft = Draft(graph, machine(threads=1 + (seed % 4 == 1)), caller_io=True)
        program = fit(draft, memory(1000 if seed % 5 == 2 else None))
        (folder := tmp_path / str(seed)).mkdir()
        binary = sanitized(program, planned(program, memory()), folder)
        given, expected = b"", []
        for sizes in allowed_sizes(graph, random):
            x = random.integers(-100, 100, at(graph.inputs[0].shape, sizes)).astype(dtype)
            expected += graph.evaluate({"x": x}).values()
            given += np.int32(list(sizes.values())).tobytes() + x.tobytes()
        for dim in graph.dims:
            for refused in (dim.min - 1, dim.max + 1, *[dim.min + 1] * (dim.step > 1)):
                given += np.int32(list((sizes | {dim.name: refused}).values())).tobytes()
        finished = subprocess.run([binary], input=given, capture_output=True)
        assert finished.returncode == 0, (seed, finished.stderr.decode())
        ends = np.cumsum([y.size for y in expected])
        *outputs, rest = np.split(np.frombuffer(finished.stdout, dtype), ends)
        assert not rest.size
        for found, y in zip(outputs, expected, strict=True):
            tolerance = 1e-4 * np.abs(y).max() if dtype == "float32" else 0
            np.testing.assert_allclose(found, y.ravel(), 0, tolerance, err_msg=f"seed {seed}")


def test_the_plan_of_any_random_network_is_proven_for_all_its_sizes(scale):
    for seed in range(100, 100 + 16 * scale):
        graph = varying_graph(seed, ("float32", "int8")[seed % 2])
        draft = Draft(graph, machine(threads=1 + (seed % 5 == 0)))
        planned(fit(draft, memory(1000 if seed % 7 == 0 else None)), memory())


def test_a_depthwise_layer_takes_an_image_that_narrows_to_one_column(workspace):
    net, random = Net(), np.random.default_rng(0)
    x, taps = (random.standard_normal(shape, "f4") for shape in ((1, 8, 9, 1), (8, 1, 3, 3)))
    net.output("y", net("Conv", net.input(x), taps, group=8, dilations=[2, 2], pads=[2] * 4))
    model = net.model
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "width"
    onnx.save(model, workspace.root / "net.onnx")
    settings = {"path": "../net.onnx", "dims": {"width": {"min": 1, "max": 20}}}
    workspace.project(model=settings, stages=["ingest", "tile", "allocate", "build"])
    workspace.doit()
    [expected] = reference(model, net.sample).values()
    np.testing.assert_allclose(Model(workspace.folder("build"))(x)["y"], expected, atol=1e-5)


def test_the_scratch_of_a_product_does_not_follow_its_most_rows():
    def scratch(most):
        network = Varying(0, "float32", (1, Dim("n", 1, most, 1, 1).size, 1, 200))
        [step] = Draft(
            network.finish(network.conv(network.image, 70, Window())), machine()
        ).steps.values()
        return sum(
            buffer.size for buffer in {ref.buffer for ref in step.refs if ref.buffer.scratch}
        )

    assert scratch(4000) == scratch(40_000) > 0


def test_the_verifier_finds_a_buffer_that_is_too_small_at_one_size():
    n = Dim("n", 1, 100).size
    network = Varying(0, "float32", (1, n, 100 - n + 1, 4))
    program = Draft(network.finish(network.same(network.image, 4)), machine()).program
    program.verify()
    [binding] = program.outputs
    object.__setattr__(binding.buffer, "size", 50 * 51 * 4 * 4 - 1)
    with pytest.raises(AssertionError, match="access outside"):
        program.verify()
