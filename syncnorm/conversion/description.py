"""Tells what `convert` made of each normalization layer, and why."""

from collections import Counter, defaultdict
from typing import Literal, NamedTuple

from torch import nn

from syncnorm._compat import BatchNormBase
from syncnorm.batchnorm.modules import SyncBatchNorm
from syncnorm.conversion import bypass
from syncnorm.conversion.convert import check_model, why_skipped
from syncnorm.conversion.fusion.prediction import Prediction
from syncnorm.conversion.fusion.running import is_fused
from syncnorm.table import format_table

Status = Literal["fused", "synchronized", "bypassed", "skipped"]


class Row(NamedTuple):
    name: str
    kind: str
    status: Status
    detail: str  # what a layer is fused with, or why it is not fused or not synchronized


class Description(tuple[Row, ...]):
    """One row for each layer. It prints as a table."""

    def __repr__(self) -> str:
        table = format_table([("layer", "class", "status", "detail"), *self])
        count = Counter(row.status for row in self)
        synchronized = count["fused"] + count["synchronized"]
        total = f"{synchronized} synchronized, {count['fused']} of them fused; {count['skipped']} skipped"
        return f"{table}\n{total}" + (f"; {count['bypassed']} bypassed" if count["bypassed"] else "")


def describe(model: nn.Module) -> Description:
    """Which layers of `model` are synchronized, fused, bypassed or skipped, with its present hooks."""
    check_model(model, "describe")
    fused, reasons = _fusions(model)
    bypassers, rows = bypass.bypassing_parents(model), []
    for name, module in model.named_modules():
        status: Status
        if module in bypassers and module not in bypass.watched:
            status = "bypassed"
            detail = f"{type(bypassers[module]).__name__} calls F.batch_norm itself, which needs patch()"
        elif module in fused:
            status, detail = "fused", "; ".join(dict.fromkeys(fused[module]))
        elif isinstance(module, SyncBatchNorm) and module._own_activation[0] is not None:
            status, detail = "fused", f"{module._own_activation[0]}, given by hand"
        elif isinstance(module, SyncBatchNorm):
            status, detail = "synchronized", reasons.get(module, "no activation directly follows")
        elif isinstance(module, BatchNormBase):
            status, detail = "skipped", "not converted"
        elif reason := why_skipped(module):
            status, detail = "skipped", reason
        else:
            continue
        rows.append(Row(name or "(model)", type(module).__name__, status, detail))
    return Description(rows)


def _fusions(model: nn.Module) -> tuple[dict[nn.Module, list[str]], dict[nn.Module, str]]:
    prediction, fused = Prediction(model, heed_hooks=True), defaultdict(list)
    reasons = dict(prediction.reasons)
    for layer, detail, modules in prediction.fusions:
        if all(map(is_fused, modules)):
            fused[layer].append(detail)
        else:
            reasons[layer] = f"fuse=True would fuse: {detail}"
    return fused, reasons
