"""A kernel set is the kernels over one vector header, with the tile that its registers hold.

A new instruction set is a header in `c/vector/` and a row here.
"""

from dataclasses import dataclass, replace

from nnmake.errors import UserError
from nnmake.targets.description import InstructionSet

# What a vector header may offer beyond the plain kernels' needs. Kernels and methods ask for these.
FUSED = "fused"
"""What `nn_partial.h` lists, with which a kernel applies an epilogue in its registers."""
MASKS = "masks"
"""Stores of part of a vector."""
PAIRS = "pairs"
"""Integer inputs are multiplied as pairs of 16 bits, for want of a dot product of bytes."""
NEIGHBOURS = "neighbours"
"""A depthwise layer's integers are multiplied for two pixels at once: `NN_NEIGHBOURS` is 2."""
UNSIGNED = "unsigned"
"""Its multiplies take unsigned bytes, or widen them in fewer steps than signed ones."""
SATURATING = "saturating"
"""x86's multiply of bytes, which saturates the sum of two products."""
WIDENING = "widening"
"""NEON's multiply of bytes, which wraps it."""
SPARSE = "sparse"
"""`nn_f32_nonzero_lanes`, and CPUs that load a vector as fast as they multiply one."""
WIDE = "wide"
"""32 vectors of 512 bits, which are multiplied faster than the second-level cache passes them."""


@dataclass(frozen=True)
class Level:
    name: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class KernelSet:
    name: str
    family: str
    """What `target.kernels` calls it, and the stem of its vector header."""
    architectures: tuple[str, ...]
    features: tuple[str, ...]
    lanes: int
    """32-bit sums in a vector."""
    pixels: int
    vectors: int
    """A tile of sums is `pixels` by `vectors` registers."""
    depth: int
    """Integer products that one instruction adds to each lane."""
    dot_input: str
    """The type in which an integer convolution takes its input..."""
    tap_input: str
    """...and the type in which a depthwise one does."""
    traits: tuple[str, ...] = ()
    own_files: tuple[tuple[str, str], ...] = ()
    """The shared files that it replaces, each with its own in `c/vector/`."""
    levels: tuple[Level, ...] = ()
    """All code is also compiled for each of these, and a call takes the first that its CPU has."""

    @property
    def panel(self) -> int:
        """Output channels in a tile."""
        return self.lanes * self.vectors

    def has(self, *traits: str) -> bool:
        return all(trait in self.traits for trait in traits)


def _x86(name: str, family: str, features: tuple[str, ...], has_dot_product: bool) -> KernelSet:
    lanes, vectors = (16, 4) if family == "avx512" else (8, 2)
    own = {"avx512": (MASKS, WIDE), "avx2": (SPARSE,), "x86": ()}[family]
    traits = FUSED, NEIGHBOURS, UNSIGNED, *own
    depth, dot_input, more = (
        (4, "uint8", ()) if has_dot_product else (2, "int16", (PAIRS, SATURATING))
    )
    tile = lanes, 6, vectors, depth
    return KernelSet(name, family, ("x86_64",), features, *tile, dot_input, "int32", traits + more)


def _neon_without_dot(name: str, architecture: str, pixels: int, vectors: int) -> KernelSet:
    tile, traits = (4, pixels, vectors, 2), (FUSED, PAIRS, WIDENING)
    return KernelSet(name, "neon", (architecture,), ("neon",), *tile, "int16", "int16", traits)


def _small_core(
    name: str, architectures: tuple[str, ...], features: tuple[str, ...], depth: int
) -> KernelSet:
    """A dot product that ends in one scalar does not fit the loops that the others share."""
    own = (("nn_i8.c", f"{name}_i8.c"),)
    return KernelSet(name, name, architectures, features, 4, 4, 1, depth, "int8", "int8", (), own)


_WITH_DSP = ("armv7e-m", "armv8-m.main", "armv8.1-m")
_AVX2 = ("avx2", "fma")
_AVX512 = ("avx512f", "avx512bw", "avx512vl")

_V3 = (*_AVX2, "f16c", "bmi", "bmi2")
_ANY_X86 = replace(
    _x86("x86", "x86", (), has_dot_product=False),
    own_files=(("nn_avx2.h", "avx2.h"), ("nn_sse2.h", "sse2.h")),
    levels=(Level("avx512", (*_V3, *_AVX512, "avx512dq", "avx512vnni")), Level("avx2", _V3)),
)

# The fastest first.
KERNEL_SETS = {
    kernels.name: kernels
    for kernels in (
        _x86("avx512_vnni", "avx512", (*_AVX512, "avx512vnni"), has_dot_product=True),
        _x86("avx512", "avx512", _AVX512, has_dot_product=False),
        _x86("avx2_vnni", "avx2", (*_AVX2, "avxvnni"), has_dot_product=True),
        _x86("avx2", "avx2", _AVX2, has_dot_product=False),
        _ANY_X86,
        KernelSet(
            "neon", "neon", ("aarch64",), ("dotprod",), 4, 6, 4, 4, "int8", "int16", (FUSED,)
        ),
        _neon_without_dot("neon_v8", "aarch64", 6, 4),
        _neon_without_dot("neon_v7", "armv7-a", 4, 2),
        KernelSet(
            *("wasm", "wasm", ("wasm32",), ("simd128",), 4, 4, 2, 2, "int16", "int32"),
            (FUSED, PAIRS, NEIGHBOURS),
        ),
        KernelSet("rvv", "rvv", ("riscv64",), ("v",), 8, 4, 2, 1, "int8", "int8"),
        _small_core("helium", ("armv8.1-m",), ("mve",), 16),
        _small_core("dsp", _WITH_DSP, ("dsp",), 4),
        _small_core("scalar", (*_WITH_DSP, "armv6-m", "riscv32", "portable-c"), (), 4),
        KernelSet("portable", "portable", (), (), 1, 2, 4, 1, "int8", "int8"),
    )
}


def kernels_for(target: InstructionSet) -> KernelSet:
    """The fastest set that the target's features allow, within `target.kernels`."""
    family = target["kernels"]
    candidates = [k for k in KERNEL_SETS.values() if family in ("auto", k.family)]
    for kernels in candidates:
        is_for_it = target["architecture"] in (kernels.architectures or [target["architecture"]])
        if is_for_it and set(kernels.features) <= set(target["features"]):
            return kernels
    raise UserError(
        f"target.kernels: {family} needs {' or '.join(candidates[-1].architectures)} with the "
        f"features {', '.join(candidates[-1].features) or 'of any such CPU'}.",
        "Choose a target that has them, or leave target.kernels out.",
    )
