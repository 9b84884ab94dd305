"""What a report says of a model's zeros."""

from collections.abc import Collection, Sequence

from torch import nn

from thinner.graph.couple import owner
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
    report.outcome = (
        f"{report.sparsity:.1%} of the weights of {len(layers):,} layer{'s' * (len(layers) > 1)} are zero, "
        f"and the saved model takes {saved.share:.1%} of the bytes. Zeros alone make nothing faster"
    )
    report.notes.append(
        "In memory and when exported, the weights are dense. thinner.compile_sparse turns zeros into speed."
    )
    rest = {
        n: p.numel() for n, p in sparse.named_parameters() if p.ndim > 1 and n not in {*weights, *ignored}
    }
    if names := [owner(name) or name for name in sorted(rest, key=lambda name: -rest[name])]:
        more = f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
        report.notes.append(
            f"{sum(rest.values()):,} weights were left dense, such as those of embeddings and of grouped, "
            f"tied or very wide layers: {', '.join(names[:_NAMED])}{more}."
        )


def _nonzeros(model: nn.Module) -> int:
    return sum(int(parameter.count_nonzero()) for parameter in model.parameters())
