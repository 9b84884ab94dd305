"""What a report says of a model's zeros."""

from collections.abc import Collection, Sequence

from torch import nn

from thinner.graph.coupling import owner
from thinner.graph.layers import Layer
from thinner.graph.saving.store import saved_bytes
from thinner.report import Figure, Part, Report

_NAMED = 6


def describe_zeros(
    report: Report, original: nn.Module, sparse: nn.Module, layers: Sequence[Layer], ignored: Collection[str]
) -> None:
    """Add the layers' sparsities and the saved size to a report, and say what zeros do not do."""
    weights = {layer.weight: sparse.get_parameter(layer.weight) for layer in layers}
    report.parts = [
        Part(name=name.removesuffix(".weight"), way="weights", before=w.numel(), after=int(w.count_nonzero()))
        for name, w in weights.items()
    ]
    report.sparsity = 1 - sum(part.after for part in report.parts) / sum(part.before for part in report.parts)
    saved = Figure(name="saved bytes", before=saved_bytes(original), after=saved_bytes(sparse), unit="bytes")
    report.figures = [Figure(name="nonzeros", before=_nonzeros(original), after=_nonzeros(sparse)), saved]
    noun = "layers" if len(layers) > 1 else "layer"
    report.outcome = (
        f"{report.sparsity:.1%} of the weights of {len(layers):,} {noun} are zero, "
        f"and the saved model takes {saved.share:.1%} of the bytes. Zeros alone make nothing faster"
    )
    report.notes.append(
        "In memory and when exported, the weights are dense. thinner.compile_sparse turns zeros into speed."
    )
    covered = {*weights, *ignored}
    rest = {name: p.numel() for name, p in sparse.named_parameters() if p.ndim > 1 and name not in covered}
    if names := [owner(name) or name for name in sorted(rest, key=lambda name: -rest[name])]:
        more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
        report.notes.append(
            f"{sum(rest.values()):,} weights were left dense, such as those of embeddings and of grouped, "
            f"tied or very wide layers: {', '.join(names[:_NAMED])}{more}."
        )


def _nonzeros(model: nn.Module) -> int:
    return sum(int(parameter.count_nonzero()) for parameter in model.parameters())
