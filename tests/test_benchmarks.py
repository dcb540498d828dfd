"""The benchmarks still run. What they measure is no test's concern."""

import subprocess
import sys
from importlib import import_module

import pytest

from benchmarks.race import Row, Turn, medians, peers_saturate
from tests.manual.pages import ROOT


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("benchmarks/[a-z]*.py"))])
def test_a_benchmark_finds_what_it_imports(name):
    assert import_module(f"benchmarks.{name}").__doc__


def test_a_gain_leaves_out_the_turns_that_lacked_a_core():
    def row(*shared):
        rounds = [{"peer": Turn([6.0]), "peer x2": turn} for turn in shared]
        return Row("net", "float32", medians(rounds), {}, 0, 1, rounds, [])

    good, bad = Turn([4.0, 4.0, 9.0]), Turn([12.0] * 9, is_disturbed=True)
    mixed = row(good, bad, bad, good, bad, bad, good)
    assert (mixed.gain("peer", 2), mixed.seconds["peer x2"]) == ("1.50 ± 0.00", 4)
    assert row(good, bad, bad).gain("peer", 2) == "disturbed"


def test_every_contestant_of_the_race_computes_the_model(corpus, tmp_path):
    options = ["--models", "tiny-kws", "--peers", "onnxruntime", "--threads", "2", "--seconds", "0"]
    command = [sys.executable, "-m", "benchmarks.race", *options, "--work", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    heads, _, *rows = (line.split("|") for line in done.stdout.splitlines() if line.startswith("|"))
    column = [head.strip() for head in heads].index("SQNR, dB")
    sqnr = {row[2].strip(): list(map(float, row[column].split("/"))) for row in rows}
    assert min(sqnr["float32"]) > 100
    alone, theirs, in_float, shared, _ = sqnr["int8"]
    assert min(alone, shared) > 20
    assert in_float > 100
    assert theirs > 20 or peers_saturate()  # Its int8 sums saturate on some CPUs.
