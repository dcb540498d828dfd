"""Races nnmake against onnxruntime, OpenVINO, MNN and ncnn in turns, and prints Markdown."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from benchmarks import mobile, models, ours, peers
from benchmarks.peers import Call, worst_sqnr_db
from nnmake.data import load_samples
from nnmake.errors import UserError
from nnmake.targets import object_cache
from nnmake.targets.host import cpu_model, describe_host

OURS, FLOAT, EXACT, PEAK = "nnmake", "nnmake, float32", "onnxruntime, exact", "peak"
PEERS: dict[str, Callable[..., Call]] = {
    "onnxruntime": peers.onnxruntime_call,
    "OpenVINO": peers.openvino_call,
    "MNN": mobile.mnn_call,
    "ncnn": mobile.ncnn_call,
}
_TURN_SECONDS = 0.02
_LEAST_ROUNDS = 7
# ncnn's workers spin for 12 ms after a call, and a worker that wakes on its caller's core may stay
# there for many turns.
_SETTLE_SECONDS, _ATTEMPTS, _MOST_WAITING = 0.05, 10, 0.2
_FEWEST_GAINS = 3


class Turn(NamedTuple):
    times: list[float]
    is_disturbed: bool = False


Round = Mapping[str, Turn]


@dataclass(frozen=True)
class Row:
    model: str
    precision: str
    seconds: Mapping[str, float]
    sqnr_db: Mapping[str, float]
    macs: int
    peak_macs_per_second: float
    rounds: Sequence[Round]
    round_trips: Sequence[float]

    @property
    def fastest_peer(self) -> str:
        return min(PEERS.keys() & self.seconds.keys(), key=self.seconds.__getitem__)

    @property
    def speed(self) -> float:
        return self.seconds[self.fastest_peer] / self.seconds[OURS]

    def gain(self, name: str, threads: int) -> str:
        """The median over the rounds, and half the distance between the quartiles."""
        pairs = ((own[name], own[f"{name} x{threads}"]) for own in self.rounds)
        gains = [
            statistics.median(one.times) / statistics.median(many.times)
            for one, many in pairs
            if not (one.is_disturbed or many.is_disturbed)
        ]
        if len(gains) < _FEWEST_GAINS:
            return "disturbed"
        low, middle, high = statistics.quantiles(gains)
        return f"{middle:.2f} ± {(high - low) / 2:.2f}"

    def on_threads(self, threads: int) -> dict[str, str]:
        theirs = min(self.seconds.get(f"{peer} x{threads}", math.inf) for peer in PEERS)
        return {
            f"speed over the fastest peer x{threads}": (
                f"{theirs / self.seconds[f'{OURS} x{threads}']:.2f}"
            ),
            "our gain": self.gain(OURS, threads),
            "the fastest peer": self.fastest_peer,
            "its gain": self.gain(self.fastest_peer, threads),
            "round trip, ns": " to ".join(f"{f(self.round_trips) * 1e9:.0f}" for f in (min, max)),
        }


def rounds(
    calls: Mapping[str, Call], seconds: float, clock: Callable[[], float], turn: Callable[..., Turn]
) -> Iterator[Round]:
    """Short turns let a drifting machine slow all contestants alike."""
    end, count = clock() + seconds, 0
    while count < _LEAST_ROUNDS or clock() < end:
        count += 1
        yield {name: turn(call, clock) for name, call in calls.items()}


def _times(call: Call, clock: Callable[[], float], seconds: float) -> list[float]:
    ends = [clock()]
    while len(ends) == 1 or ends[-1] - ends[0] < seconds:
        call()
        ends.append(clock())
    return [end - start for start, end in pairwise(ends)]


def short_turn(call: Call, clock: Callable[[], float]) -> Turn:
    call()  # Takes the caches back from the contestant before.
    return Turn(_times(call, clock, _TURN_SECONDS))


def settled_turn(call: Call, clock: Callable[[], float]) -> Turn:
    """For a race on threads. It is timed again until each thread has had a core to itself."""
    _times(call, clock, _SETTLE_SECONDS)
    for _ in range(_ATTEMPTS):
        before, times = _waits(), _times(call, clock, _SETTLE_SECONDS)
        waited = sum(seconds - before.get(thread, 0) for thread, seconds in _waits().items())
        if waited <= _MOST_WAITING * sum(times):
            return Turn(times)
    return Turn(times, is_disturbed=True)


def _waits() -> dict[Path, float]:
    """On Linux, the seconds for which each thread of this process has been ready without a core."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            waits[path] = int(path.read_text().split()[1]) / 1e9
    return waits


def medians(found: Sequence[Round]) -> dict[str, float]:
    """Of each contestant's undisturbed turns, if it had any."""

    def median(turns: list[Turn]) -> float:
        kept = [turn for turn in turns if not turn.is_disturbed] or turns
        return statistics.median(seconds for turn in kept for seconds in turn.times)

    return {name: median([own[name] for own in found]) for name in found[0]}


def race(calls: Mapping[str, Call], seconds: float, clock: Callable[[], float]) -> dict[str, float]:
    """Median seconds a call."""
    return medians(list(rounds(calls, seconds, clock, short_turn)))


def measure(name: str, precision: str, peak: tuple[Call, int], options: argparse.Namespace) -> Row:
    model = models.find_model(name, options.work, precision)
    original = peers.prepare(models.find_model(name, options.work), "float32", options.work)
    theirs = peers.prepare(model, precision, options.work)
    sample = load_samples(model.data, peers.inputs_of(original))[0]
    folder, result = ours.build(model, precision, options.target, options.work)
    calls = {OURS: ours.nnmake_call(folder, sample)}
    rivals = [
        peer
        for peer in options.peers
        if peer not in mobile.PEERS
        or (precision == "float32" and mobile.serves(peer, theirs, sample))
    ]
    calls |= {peer: PEERS[peer](theirs, sample) for peer in rivals}
    if precision == "int8":
        folder, _ = ours.build(model, "float32", options.target, options.work)
        calls[FLOAT] = ours.nnmake_call(folder, sample)
    if (threads := options.threads) > 1:
        folder, _ = ours.build(model, precision, options.target, options.work, threads)
        calls[f"{OURS} x{threads}"] = ours.nnmake_call(folder, sample)
        for peer in rivals:
            calls[f"{peer} x{threads}"] = PEERS[peer](theirs, sample, threads=threads)
    elif precision != "float32" and peers_saturate():
        calls[EXACT] = peers.onnxruntime_call(theirs, sample, exact=True)
    expected = peers.onnxruntime_call(original, sample)()
    sqnr = {who: worst_sqnr_db(call(), expected) for who, call in calls.items()}
    clock = time.process_time if options.cpu_time else time.perf_counter
    turn, found, trips = settled_turn if threads > 1 else short_turn, [], []
    for own in rounds({PEAK: peak[0], **calls}, options.seconds, clock, turn):
        found.append(own)
        if threads > 1:
            trips.append(min(ours.round_trip(options.work) for _ in range(3)))
    seconds = medians(found)
    peak_rate = peak[1] / seconds.pop(PEAK)
    return Row(name, precision, seconds, sqnr, result["macs"], peak_rate, found, trips)


def peers_saturate() -> bool:
    features = set(describe_host()["features"])
    return "avx2" in features and not features & {"avxvnni", "avx512vnni"}


def markdown(rows: Sequence[Row], options: argparse.Namespace) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row.seconds))
    cells = [
        [
            row.model,
            row.precision,
            *(f"{row.seconds[n] * 1e3:.4g}" if n in row.seconds else "" for n in names),
            f"{row.speed:.2f}",
            f"{row.macs / row.seconds[OURS] / row.peak_macs_per_second:.0%}",
            " / ".join(f"{value:.0f}" for value in row.sqnr_db.values()),
        ]
        for row in rows
    ]
    heads = ["model", "type", *names, "speed over the fastest peer", "of peak", "SQNR, dB"]
    if (threads := options.threads) > 1:
        heads += rows[0].on_threads(threads)
        for line, row in zip(cells, rows, strict=True):
            line += row.on_threads(threads).values()
    peaks, means = [], []
    for precision in dict.fromkeys(row.precision for row in rows):
        own = [row for row in rows if row.precision == precision]
        rate = statistics.median(row.peak_macs_per_second for row in own)
        peaks.append(f"{2 * rate / 1e9:.0f} GOP/s in {precision}")
        speeds = [row.speed for row in own]
        mean = statistics.geometric_mean(speeds)
        means.append(
            f"{precision}: geometric mean of the speeds {mean:.2f}, lowest {min(speeds):.2f}."
        )
    lines = [
        f"{cpu_model()}, with {', '.join(describe_host()['features'])}; target {options.target}.",
        f"Measured peak of one core: {', '.join(peaks)}.",
        ", ".join(f"{peer} {version(peer.lower())}" for peer in options.peers) + ".",
        f"Median {'CPU ' * options.cpu_time}milliseconds a call from Python, on one thread "
        "unless a column says xN.",
        "SQNR is that of one sample against the float model, in the order of the columns.",
        "MNN and ncnn race in float32, where they convert the model and compute it correctly.",
        "",
        tabulate(cells, heads, "github", disable_numparse=True),
        "",
        *means,
    ]
    if threads > 1:
        lines.append(
            f"A gain is the speed on {threads} threads over that on one: the median of the rounds, "
            "± half the distance between their quartiles. Turns in which threads kept waiting for "
            "a core are left out. The fastest peer is that on one thread. "
            "A round trip is that of a cache line between two cores, after each round."
        )
    if EXACT in names:
        lines.append(
            "Without VNNI the peers' int8 kernels saturate, which is faster than the exact sums "
            f'of nnmake, of the peak and of "{EXACT}".'
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--threads", type=int, default=1, help="also race on so many threads")
    add("--precision", nargs="+", choices=models.PRECISIONS, default=list(models.PRECISIONS))
    add("--target", default="host", help="a preset, or a target file's absolute path")
    add("--seconds", type=float, default=3, help="the least time of each row's race")
    add("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    work = object_cache.location().with_name("benchmarks")
    add("--work", type=Path, default=work, help="where models and builds are kept")
    options = parser.parse_args()
    if not all(find_spec(peer if peer == "MNN" else peer.lower()) for peer in options.peers):
        sys.exit("Run `pip install --no-deps openvino MNN ncnn pnnx`, which leaves telemetry out.")
    if options.cpu_time and options.threads > 1:
        parser.error("CPU time shows no gain from threads, so --cpu-time needs --threads 1.")
    options.work = options.work.resolve()
    options.work.mkdir(parents=True, exist_ok=True)
    rows = []
    try:
        peaks = ours.peak_calls(options.work)
        for precision in options.precision:
            for name in options.models:
                if name not in models.PRECISIONS[precision]:
                    continue
                peak = peaks["float32" if precision == "float32" else "int8"]
                rows.append(measure(name, precision, peak, options))
                print(f"{name} {precision}: {rows[-1].speed:.2f}", file=sys.stderr)
    except UserError as error:
        sys.exit(str(error))
    print(markdown(rows, options))


if __name__ == "__main__":
    main()
