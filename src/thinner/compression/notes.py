"""What the report of `compress` says about how the model was shrunk."""

from typing import Any

from thinner.compression.parts import PrunableParts
from thinner.compression.shrinker import BuiltModel, Shrinker
from thinner.graph.costs import ACCESS, Energy
from thinner.graph.edits import SetShim, plan_of
from thinner.graph.edits.primitives import Unparametrize
from thinner.graph.zeros import share_of_zeros, sparse_weights
from thinner.report import Part
from thinner.transforms.config import CompressionConfig, name_of

_ANALYTIC = (
    f"Energy was not measured. It is from an analytic model: MACs, plus {ACCESS} for each value that a "
    "product reads or writes. Pass meter= to measure it."
)


def describe_changes(config: CompressionConfig, parts: PrunableParts) -> dict[str, Any]:
    """Return the report's `parts`, in the order of the model's modules, and the transforms' own fields."""
    changes, total = [], config.total_damage
    fields: dict[str, Any] = {"notes": []}
    for transform in parts.in_order({*parts.found, *config.options}):
        chosen = config[transform.name]
        for part, option in chosen.items():
            way, before, after = transform.describe(part, option)
            damage = config.damage.get((transform.name, part))
            share = damage / total if total and damage is not None else None
            changes.append(
                Part(name=name_of(part) or "model", way=way, before=before, after=after, damage=share)
            )
        own = transform.report_fields(chosen)
        fields |= own | {"notes": fields["notes"] + own.get("notes", [])}
    order = {name: index for index, (name, _) in enumerate(parts.graph.model.named_modules())}
    return fields | {"parts": sorted(changes, key=lambda part: order.get(part.name.partition("#")[0], -1))}


def notes_on(built: BuiltModel, shrinker: Shrinker, share: float) -> list[str]:
    """Return remarks on shims, folded weights, zeros, the source of energy and the price of portability."""
    edits, original = plan_of(built.model).edits, shrinker.graph.model
    notes = [_ANALYTIC] if isinstance(shrinker.cost, Energy) else []
    shims = {edit.module: edit.rewrites for edit in edits if isinstance(edit, SetShim)}
    if names := ", ".join(module or "the model itself" for module, rewrites in shims.items() if rewrites):
        notes.append(
            f"Shims correct sizes in the code of {names}. TorchScript and DataParallel need shims=False."
        )
    if folded := sum(isinstance(edit, Unparametrize) for edit in edits):
        notes.append(f"weight_norm or another parametrization was folded into {folded:,} of the layers.")
    if sparse_weights(original):
        spared = ", so its sparse layers were not factorized" if "rank" in shrinker.parts.found else ""
        notes.append(
            f"The model is sparse{spared}. Zeros "
            f"were {share_of_zeros(original):.1%} of its weights, and are {share_of_zeros(built.model):.1%} "
            "of those that are left."
        )
    if shrinker.wider and (damage := built.config.total_damage):
        times = damage / max(shrinker.choose(share, shrinker.wider).total_damage, 1e-3 * damage)
        price = f"the predicted damage is {times:.3g} times what it would be without"
        notes.append(
            f"Portability has a price: {price}." if times > 1.05 else "Portability cost nothing here."
        )
    return notes
