"""What each suite measures, and against whom."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

# The contenders. OURS exchanges on MPI wherever the job has it.
OURS = "syncnorm"
ON_TORCH = "syncnorm on Gloo/NCCL"
FUNCTION = "syncnorm function"
COMPILED = "syncnorm compiled"
UNFUSED = "syncnorm unfused"
SILENT = "syncnorm, no exchange"
LOW_MEMORY = "syncnorm, low_memory()"
TORCH = "torch"
CHECKPOINTED = "torch, checkpointed"
INPLACE_ABN = "InPlace-ABN"
TORCH_COMPILED = "torch compiled"
TORCH_WAITING = "torch, kept in step"
TORCH_SYNC = "torch SyncBatchNorm"
QUANTIZED = "torch quantized"
ONEDNN = "oneDNN"
FAIRSCALE = "FairScale"
BREVITAS = "Brevitas"
RATIOS = {OURS: 1.0, "syncnorm, ratio 0.875": 0.875, "syncnorm, ratio 0.5": 0.5}
EXCHANGES = {OURS: "exchanges alone", ON_TORCH: "exchanges alone on Gloo/NCCL"}
COPIES = ("torch copy", "NumPy copy")

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8, "int8": 1}
LAYOUTS = ("contiguous", "channels-last")
VARIANTS = tuple(product(("float32", "bfloat16"), LAYOUTS))
COMMON_VARIANTS = (VARIANTS[0], VARIANTS[-1])

# How often each feature must read or write a tensor of the input's size. A copy is two such passes.
PASSES = {"plain": 8, "relu": 8, "residual": 10, "masked": 8, "frozen": 5, "eval": 2, "int8": 2, "lrn": 5}
CURVES = ("silu", "hardswish")
PASSES |= dict.fromkeys(CURVES, 8)

Shape = tuple[int, ...]

# Batch norm inputs, without the batch axis. The kernels were tuned on the first network only.
TUNED = "ResNet-50"
NETWORKS: dict[str, list[Shape]] = {
    TUNED: [
        (64, 112, 112), (64, 56, 56), (256, 56, 56), (128, 28, 28), (512, 28, 28),
        (256, 14, 14), (1024, 14, 14), (512, 7, 7), (2048, 7, 7),
    ],
    "MobileNetV2": [(24, 56, 56), (144, 28, 28), (960, 7, 7)],
    "EfficientNet-B3": [(48, 38, 38), (816, 19, 19)],
    "DenseNet-121": [(224, 28, 28), (736, 14, 14)],
    "DeepLabV3": [(256, 33, 33), (256, 1, 1)],
    "PointNet": [(128, 1024)],
    "ECAPA-TDNN": [(512, 301)],
    "MLP head": [(2048,)],
    "R3D-18": [(128, 8, 28, 28), (512, 2, 7, 7)],
    "3D U-Net": [(256, 12, 12, 12)],
}  # fmt: skip
# The inputs of the batch norms that SiLU follows, for images of 224² and 640².
CURVE_INPUTS: dict[str, list[Shape]] = {
    "EfficientNet-B0": [
        (32, 112, 112), (96, 112, 112), (96, 56, 56), (144, 56, 56), (144, 28, 28), (240, 28, 28),
        (240, 14, 14), (480, 14, 14), (672, 14, 14), (672, 7, 7), (1152, 7, 7), (1280, 7, 7),
    ],
    "YOLO11n": [
        (16, 320, 320), (8, 160, 160), (16, 160, 160), (32, 160, 160), (64, 160, 160), (16, 80, 80),
        (32, 80, 80), (64, 80, 80), (80, 80, 80), (128, 80, 80), (32, 40, 40), (64, 40, 40), (80, 40, 40),
        (128, 40, 40), (64, 20, 20), (80, 20, 20), (128, 20, 20), (256, 20, 20),
    ],
}  # fmt: skip
TORCHVISION_NAMES = {
    "DenseNet-121": "densenet121",
    "EfficientNet-B0": "efficientnet_b0",
    "MobileNetV2": "mobilenet_v2",
}
LRN_INPUTS = {"AlexNet": [(96, 55, 55), (256, 27, 27)], "GoogLeNet": [(64, 57, 57), (192, 57, 57)]}
USUAL = (256, 56, 56)  # timed at a usual size and at ten times that
MIDDLING = (8, 256, 28, 28)


@dataclass(frozen=True)
class Case:
    feature: str
    shape: Shape  # on each rank
    dtype: str = "float32"
    layout: str = "contiguous"
    contenders: tuple[str, ...] = (OURS, TORCH)
    network: str = ""
    beta: float | None = None
    all_threads: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def name(self) -> str:
        words = self.network, self.feature, "x".join(map(str, self.shape)), self.dtype, self.layout
        extras = self.beta and f"beta={self.beta}", self.all_threads and "all-threads"
        return " ".join(word for word in (*words, *extras) if word)


@dataclass(frozen=True)
class Scope:
    gpu: bool
    full: bool
    ranks: int

    @property
    def variants(self) -> tuple[tuple[str, ...], ...]:
        return VARIANTS if self.full else COMMON_VARIANTS

    @property
    def synchronized_peer(self) -> str:
        return TORCH_SYNC if self.gpu else FAIRSCALE

    @property
    def copies(self) -> tuple[str, ...]:
        return COPIES[:1] if self.gpu else COPIES

    def images(self, batch: int, side: int = 224) -> Shape:
        side = side if self.full or self.gpu else 64
        return batch, 3, side, side


def _layers(scope: Scope) -> Iterator[Case]:
    if scope.gpu:
        everyone = (OURS, ON_TORCH, TORCH_SYNC, TORCH)
        features = {"plain": everyone, "residual": everyone, "eval": (OURS, TORCH)}
    else:
        features = {"plain": (OURS, TORCH, FAIRSCALE), "relu": (OURS, TORCH), "eval": (OURS, TORCH)}
    batches = (2,) if not scope.full else (2, 64) if scope.gpu else (2, 8, 32)
    for network in [TUNED] if scope.gpu else NETWORKS:
        shapes = NETWORKS[network] if scope.full or network == TUNED else NETWORKS[network][-1:]
        for shape, batch, (dtype, layout), feature in product(shapes, batches, scope.variants, features):
            if math.prod(shape[1:]) == 1 and scope.full and layout != LAYOUTS[0]:
                continue  # with one position a sample, the layouts are the same
            yield Case(feature, (batch, *shape), dtype, layout, features[feature], network)


def _activations(scope: Scope) -> Iterator[Case]:
    for network, shapes in CURVE_INPUTS.items():
        for shape, (dtype, layout), feature in product(shapes, scope.variants, CURVES):
            yield Case(feature, (2, *shape), dtype, layout, network=network)


def _sizes(scope: Scope) -> Iterator[Case]:
    small = [((16, 4, 4), 0.002, 1), ((64, 14, 14), 0.1, 1), ((256, 28, 28), 3, 1), (USUAL, 40, 1)]
    large = [((2048, 7, 7), 200, 1), ((64, 112, 112), 200, 1), (USUAL, 40, 10)]
    contenders = (OURS, *([ON_TORCH, TORCH_SYNC] if scope.gpu else []), TORCH, *scope.copies)
    for (shape, megabytes, times), (dtype, layout) in product(small + large * scope.full, scope.variants):
        batch = times * round(megabytes * 1e6 / Case("plain", shape, dtype).bytes)
        yield Case("plain", (batch, *shape), dtype, layout, contenders)


def _features(scope: Scope) -> Iterator[Case]:
    floats = ("float32", "bfloat16", "float16", "float64") if scope.full else ("float32",)
    for feature in PASSES:
        variants = list(product(("int8",) if feature == "int8" else floats, LAYOUTS))
        for dtype, layout in variants:
            compiled = [COMPILED, TORCH_COMPILED] if scope.full and (dtype, layout) == variants[0] else []
            quantized = [QUANTIZED] if feature == "int8" and not scope.gpu else []
            contenders = (OURS, FUNCTION, TORCH, *compiled, *quantized, *scope.copies)
            yield Case(feature, MIDDLING, dtype, layout, contenders, beta=0.75 if feature == "lrn" else None)


def _peers(scope: Scope) -> Iterator[Case]:
    native = [] if scope.gpu else [ONEDNN]
    contenders = (OURS, ON_TORCH, TORCH, TORCH_COMPILED, *native, scope.synchronized_peer)
    shapes = [(2, 512, 7, 7), (8, 256, 56, 56)] if scope.full else [MIDDLING]
    for shape, (dtype, layout), feature in product(shapes, COMMON_VARIANTS, ("plain", "relu")):
        yield Case(feature, shape, dtype, layout, contenders, TUNED)


def _threads(scope: Scope) -> Iterator[Case]:
    shapes = [(2, 512, 7, 7), MIDDLING, (32, 256, 56, 56)] if scope.full else [MIDDLING]
    for shape, (dtype, layout), all_threads in product(shapes, COMMON_VARIANTS, (False, True)):
        yield Case("plain", shape, dtype, layout, (OURS, TORCH, COPIES[0]), all_threads=all_threads)


def _lrn(scope: Scope) -> Iterator[Case]:
    batches = (2, 64) if scope.gpu else (8,) if scope.full else (1,)
    for network, shapes in LRN_INPUTS.items():
        for shape, batch, (dtype, layout), beta in product(shapes, batches, scope.variants, (0.75, 0.6)):
            yield Case("lrn", (batch, *shape), dtype, layout, (OURS, TORCH, *scope.copies), network, beta)


def _step(scope: Scope) -> Iterator[Case]:
    controls = (ON_TORCH, SILENT) if scope.gpu else (SILENT, TORCH_WAITING) * scope.full
    contenders = (OURS, UNFUSED, *controls, TORCH, scope.synchronized_peer)
    variants = COMMON_VARIANTS if scope.gpu else VARIANTS[: 1 + scope.full]
    for batch, (dtype, layout) in product((2, 64) if scope.gpu and scope.full else (2,), variants):
        yield Case("step", scope.images(batch), dtype, layout, contenders, TUNED)


def _memory(scope: Scope) -> Iterator[Case]:
    contenders = (OURS, LOW_MEMORY, TORCH, CHECKPOINTED)
    yield Case("memory", scope.images(4), contenders=(*contenders, INPLACE_ABN), network=TUNED)
    for network in TORCHVISION_NAMES:
        yield Case("memory", scope.images(4), contenders=contenders, network=network)
    yield Case("memory", scope.images(2, 640), contenders=contenders, network="YOLO11n")


def _graphs(scope: Scope) -> Iterator[Case]:
    if scope.gpu and scope.ranks == 1:
        for batch, (dtype, layout) in product((2, 64) if scope.full else (2,), COMMON_VARIANTS):
            yield Case("graph", scope.images(batch), dtype, layout, (OURS, TORCH), TUNED)


def _binary(scope: Scope) -> Iterator[Case]:
    step = Case("binary", scope.images(128 if scope.gpu else 32), contenders=(*RATIOS, TORCH, BREVITAS))
    for dtype, layout in COMMON_VARIANTS[: 1 + scope.gpu]:
        yield replace(step, dtype=dtype, layout=layout, network="ResNet-18")
    compiled = (COMPILED,) * scope.full
    yield replace(step, shape=MIDDLING, contenders=(*step.contenders, *compiled), network="3x3 convolution")


def _scaling(scope: Scope) -> Iterator[Case]:
    network, side, whole_batch = (TUNED, 224, 64) if scope.gpu else ("ResNet-18", 112, 16)
    contenders = (OURS, ON_TORCH, SILENT, TORCH, *EXCHANGES.values())
    yield Case("weak", scope.images(2, side), contenders=contenders, network=network)
    if whole_batch % scope.ranks == 0:
        shape = scope.images(whole_batch // scope.ranks, side)
        yield Case("strong", shape, contenders=contenders, network=network)


def _startup(scope: Scope) -> Iterator[Case]:
    yield Case("startup", scope.images(2), contenders=(OURS, UNFUSED)[: 1 + scope.full], network=TUNED)


@dataclass(frozen=True)
class Suite:
    cases: Callable[[Scope], Iterator[Case]]
    seconds: float  # for each contender of each case, in a full run on the CPU
    quick: bool = False  # part of the default run
    memory: bool = True


# In running order. Those that wait for torch.compile come last, where a time limit cuts.
SUITES = {
    "layers": Suite(_layers, 0.03, quick=True, memory=False),
    "activations": Suite(_activations, 0.03, memory=False),
    "sizes": Suite(_sizes, 0.1, quick=True),
    "lrn": Suite(_lrn, 0.1, quick=True),
    "step": Suite(_step, 30, quick=True),
    "memory": Suite(_memory, 5),
    "startup": Suite(_startup, 0),
    "scaling": Suite(_scaling, 1, memory=False),
    "binary": Suite(_binary, 2, memory=False),
    "graphs": Suite(_graphs, 0.3, memory=False),
    "threads": Suite(_threads, 0.1),
    "features": Suite(_features, 0.04),
    "peers": Suite(_peers, 0.1),
}


def select(suite: str, scope: Scope, patterns: list[str], without: list[str]) -> list[Case]:
    """The suite's cases whose names match every pattern, less the contenders in `without`."""
    return [
        replace(case, contenders=tuple(name for name in case.contenders if name not in without))
        for case in SUITES[suite].cases(scope)
        if all(re.search(pattern, case.name) for pattern in patterns)
    ]
