"""What the report says of how a model was shrunk."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from thinner.compression.shrinker import Shrinker, Shrunk
from thinner.compression.space import whole_of
from thinner.graph.cost.energy import ACCESS, Energy
from thinner.graph.edits import SetShim, plan_of
from thinner.graph.edits.growing import Branch
from thinner.graph.edits.parametrized import Unparametrize
from thinner.graph.edits.primitives import SetSize
from thinner.graph.zeros import share_of_zeros, sparse_weights
from thinner.report import Part

_ANALYTIC = (
    f"Energy was not measured. It is from an analytic model: MACs, plus {ACCESS} for each value that a "
    "product reads or writes. Pass meter= to measure it."
)


def parts_of(shrunk: Shrunk) -> list[Part]:
    """What changed, in the order of the model's modules."""
    design, total = shrunk.design, shrunk.design.total_damage
    sizes: list[tuple[Any, str, int, int]] = [
        *(
            (group, "channels", group.width * group.step, (group.width - len(gone)) * group.step)
            for group, gone in shrunk.cut.removed.items()
        ),
        *((layer, f.label, f.full_rank(whole_of(layer)), rank) for layer, (f, rank) in design.ranks.items()),
        *((block, "block", 1, 0) for block in design.dropped),
    ]
    shares = {part: damage / total for part, damage in design.damage.items() if total}
    parts = [
        Part(name=part.name, way=way, before=before, after=after, damage=shares.get(part))
        for part, way, before, after in sizes
    ]
    order = {name: index for index, (name, _) in enumerate(shrunk.cut.graph.model.named_modules())}
    return sorted([*parts, *_kernels_of(shrunk)], key=lambda part: order.get(part.name.partition("#")[0], -1))


def _kernels_of(shrunk: Shrunk) -> Iterator[Part]:
    """The convolutions whose kernels have shrunk. Filters of several sizes count as their mean."""
    original = shrunk.cut.graph.model
    for edit in plan_of(shrunk.model).edits[len(plan_of(original).edits) :]:
        if isinstance(edit, Branch) or (isinstance(edit, SetSize) and edit.attribute == "kernel_size"):
            before, after = (_area(model.get_submodule(edit.module)) for model in (original, shrunk.model))
            yield Part(name=edit.module, way="kernel area", before=before, after=after)


def _area(conv: nn.Module) -> int:
    weights = [weight for weight in conv.parameters() if weight.ndim > 2]
    return sum(weight[:, 0].numel() for weight in weights) // sum(map(len, weights))


def notes_on(shrunk: Shrunk, shrinker: Shrinker, share: float) -> list[str]:
    """Shims, the source of a figure of energy, and the price of portability."""
    shims = {edit.module: edit.rewrites for edit in plan_of(shrunk.model).edits if isinstance(edit, SetShim)}
    notes = [_ANALYTIC] if isinstance(shrinker.cost, Energy) else []
    if names := ", ".join(module or "the model itself" for module, rewrites in shims.items() if rewrites):
        notes.append(
            f"Shims correct sizes in the code of {names}. TorchScript and DataParallel need shims=False."
        )
    if folded := sum(isinstance(edit, Unparametrize) for edit in plan_of(shrunk.model).edits):
        notes.append(f"weight_norm or another parametrization was folded into {folded:,} of the layers.")
    if sparse_weights(original := shrinker.graph.model):
        notes.append(
            f"The model is sparse, so its sparse layers were not factorized. Zeros "
            f"were {share_of_zeros(original):.1%} of its weights, and are {share_of_zeros(shrunk.model):.1%} "
            "of those that are left."
        )
    if shrinker.wider and (damage := shrunk.design.total_damage):
        times = damage / max(shrinker.design(share, shrinker.wider).total_damage, 1e-3 * damage)
        price = f"the predicted damage is {times:.3g} times what it would be without"
        notes.append(
            f"Portability has a price: {price}." if times > 1.05 else "Portability cost nothing here."
        )
    return notes
