"""Calibration's compiled loops give numpy's bits."""

import numpy as np

from nnmake.ir.expr import EXPRESSIONS, Expr, call, literal, load, result
from nnmake.ir.tensor import Tensor
from nnmake.stages.quantize.compiled import CompiledLoops

SHAPE = (1, 40, 30, 19)


def test_a_compiled_epilogue_equals_numpys_and_other_expressions_stay_with_numpy():
    random = np.random.default_rng(0)
    sums = random.normal(0, 90, SHAPE).astype(np.float32)
    sums.flat[:6] = np.nan, np.inf, -np.inf, 0.5, 1.5, -2.5
    arrays = [
        random.integers(-128, 128, SHAPE[::-1], np.int8).T,
        random.normal(size=(1, 1, 1, 19)).astype(np.float32),
        random.normal(size=(1, 40, 30, 1)).astype(np.float32),
        random.normal(size=(1, 1, 30, 19)).astype(np.float32),
    ]
    residual, channels, rows, columns = (load(Tensor.constant(x, "x")) for x in arrays)
    values = {
        x.value: array for x, array in zip((residual, channels, rows, columns), arrays, strict=True)
    }
    grid = literal(0.37, "float32"), literal(-3, "int8")
    total = result("float32") * channels - rows + call("dequantize", residual, *grid)
    cases = [call("quantize", call("max", total, -7), *grid), total + columns, call("tanh", total)]
    table = Expr("table", "int8", value=tuple(range(-128, 128)))
    cases.append(call("lookup", table, residual.cast("int32") + 128))
    loops, taken = CompiledLoops(worth_compiling=0), []

    def watched(expr, leaves):
        taken.append(loops(expr, leaves))
        return taken[-1]

    for expr in cases:
        expected = expr.evaluate(values.get, sums)
        with EXPRESSIONS.through(watched):
            np.testing.assert_array_equal(expr.evaluate(values.get, sums), expected, strict=True)
    assert [x is not None for x in taken] == [True, False, False, False]


def test_numpy_goes_on_where_no_loop_can_be_built(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    sums, loops = np.full(SHAPE, -3, np.int16), CompiledLoops(worth_compiling=0)
    expr = call("abs", result("int16"))
    assert loops(expr, {0: sums}) is None
    with EXPRESSIONS.through(loops):
        np.testing.assert_array_equal(expr.evaluate({}.get, sums), -sums, strict=True)
