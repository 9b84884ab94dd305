"""One pass forward and one back, which tell what each format of each matrix, and each cut, would cost.

Labels are drawn from the model's own predictions, so the gradients' second moment is the curvature of the KL
divergence from it. Only the residual stream is kept between branches, and each is run again on the way back.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from thinner.backends.language.families import HEAD
from thinner.compression.language.decoder import Decoder, WorkingBranch
from thinner.compression.language.moments import SecondMoment, caps
from thinner.compression.language.stages import Stages, Tensors
from thinner.core.progress import track
from thinner.nn.weight_formats import WeightFormat
from thinner.quantization.blocks import Moments, expected_damage, rounded_inputs, row_costs

_TOKENS_PER_CHANNEL, _FEWEST_TOKENS = 2, 6144
_AT_ONCE = 128
"""So many tokens have their logits at a time."""
_TRIED = 128
"""On about so many tokens it is tried what the runtime's rounding of the inputs does."""
_OCTAVES = 2
"""The most that a column is rescaled."""


def study(
    decoder: Decoder, texts: list[Tensor], formats: Mapping[str, list[WeightFormat]], stages: Stages
) -> dict[str, Tensors]:
    """Return the findings on each branch, by its place, and on the "tables".

    Each has "LAYER.damage" for the layer's `formats`. A branch has the scales "inputs" and "hidden", and the
    damage without each of its "units" and without the "branch". The large moments are left to `moment_of`.
    """
    if stages.read("study-tables") is None:
        step = max(1, round(sum(map(len, texts)) / studied_tokens(decoder)))
        _study(decoder, texts[::step], formats, stages)
    found = ((name, stages.read(f"study-{name}") or {}) for name in (*map(str, decoder.places), "tables"))
    return {name: {key: each.clone() for key, each in its.items() if each.ndim < 2} for name, its in found}


def moment_of(stages: Stages, part: str, layer: str) -> Tensor | None:
    """Read the moment of a table's inputs, or that of a layer's gradients if its branch's study kept it."""
    return (stages.read(f"study-{part}") or {}).get(f"{layer}.moment")


def studied_tokens(decoder: Decoder) -> int:
    """Return about how many of the tokens go through the study."""
    return max(_FEWEST_TOKENS, _TOKENS_PER_CHANNEL * decoder.config.hidden_size)


def _study(
    decoder: Decoder, texts: list[Tensor], formats: Mapping[str, list[WeightFormat]], stages: Stages
) -> None:
    table, lengths = decoder.matrix(decoder.family.table), list(map(len, texts))
    streams = [decoder.embedded(table[ids.to(table.device)]) for ids in texts]
    for place in track(decoder.places, "Running the original"):
        stages.write(f"stream-{place}", {"stream": torch.cat(streams).bfloat16()})
        streams = list(map(WorkingBranch(decoder, place), streams))
    gradients, head_inputs, head_rows = _from_the_head(decoder, streams)
    norm = decoder.in_float(decoder.family.last_norm)
    tried = torch.cat([_some(norm(stream.detach()), len(texts)) for stream in streams])
    for place in track(decoder.places[::-1], "Weighing the layers"):
        streams = list(stages.take(f"stream-{place}")["stream"].to(gradients[0]).split(lengths))
        stages.write(
            f"study-{place}", _back_through(WorkingBranch(decoder, place), streams, gradients, formats)
        )
    at_start = SecondMoment()
    for gradient in gradients:
        at_start.add(gradient[1:])
    counts = torch.cat(texts).bincount(minlength=len(table)).to(head_rows)
    uses = {decoder.family.table: (at_start.of_gradients(), counts / counts.sum())}
    if decoder.is_tied:
        # A token is read about as often as it is predicted, so its row has one weight for both uses.
        both = uses[decoder.family.table][0] + head_rows.sum() * head_inputs
        uses = {decoder.family.table: (both, head_rows / head_rows.sum())}
    else:
        uses[HEAD] = head_inputs, head_rows
    found: Tensors = {}
    for name, (inputs, rows) in uses.items():
        damage = expected_damage(decoder.matrix(name), formats[name], rows, Moments.of(inputs).costs)
        found |= {f"{name}.moment": inputs, f"{name}.damage": torch.tensor(damage)}
    head, chances = decoder.tables[-1], decoder.logits(tried).softmax(1)

    def at_the_head(errors: Tensor) -> Tensor:
        moved = decoder.logits(errors)
        return (chances * (moved - (chances * moved).sum(1, keepdim=True)).square()).sum(1)

    found[f"{head}.damage"] += _damage_of_inputs(tried, formats[head], at_the_head)
    stages.write("study-tables", found)


def _some(rows: Tensor, texts: int) -> Tensor:
    """Return one text's share of the tokens to try. The first of a text is unlike the others."""
    return rows[1 :: max(1, len(rows) * texts // _TRIED)].detach().clone()


def _damage_of_inputs(
    x: Tensor, formats: list[WeightFormat], curvature: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return what each format does by having the inputs rounded, which a few huge channels make coarse."""
    blocks = {format.input_block for format in formats} - {None}
    damage = {block: float(curvature(rounded_inputs(x, block) - x).mean()) / 2 for block in blocks}
    return torch.tensor([damage.get(format.input_block, 0.0) for format in formats])


def _from_the_head(decoder: Decoder, streams: list[Tensor]) -> tuple[list[Tensor], Tensor, Tensor]:
    """Return each stream's gradient, the moment of the head's inputs, and the cost of each of its rows."""
    norm, inputs, gradients = decoder.in_float(decoder.family.last_norm), SecondMoment(), list[Tensor]()
    rows, generator = torch.zeros(decoder.config.vocab_size).to(streams[0]), torch.Generator().manual_seed(0)

    def gradient_at(normed: Tensor) -> Tensor:
        chances = decoder.logits(normed).softmax(1)
        rows.add_((chances * (1 - chances)).sum(0))
        marks = torch.rand(len(normed), 1, generator=generator).to(chances)
        labels = torch.searchsorted(chances.cumsum(1), marks).clamp_(max=len(rows) - 1)
        chances.scatter_(1, labels, chances.gather(1, labels) - 1)
        total, start = torch.zeros_like(normed), 0
        for part in decoder.head_parts():
            total.addmm_(chances[:, start : (start := start + len(part))], part)
        return total

    for stream in streams:
        with torch.enable_grad():
            normed = norm(stream.requires_grad_())
        inputs.add(normed.detach())
        gradient = torch.cat([gradient_at(part) for part in normed.split(_AT_ONCE)])
        gradients += torch.autograd.grad(normed, stream, gradient)
    return gradients, inputs.of_inputs(), rows / inputs.count


def _back_through(
    branch: WorkingBranch,
    streams: list[Tensor],
    gradients: list[Tensor],
    formats: Mapping[str, list[WeightFormat]],
) -> Tensors:
    """Move the gradients from behind a branch to before it, in place, and return the findings on it."""
    normed_moment, hidden_moment, removal = SecondMoment(), SecondMoment(), 0.0
    # The hidden units of a feed-forward layer are many, and their gradients are hardly correlated.
    is_attention = branch.place.branch.kind == "attention"
    full = {layer: SecondMoment() for layer in (*branch.readers * is_attention, branch.writer)}
    diagonals = {layer: torch.zeros_like(layer.weight[:, 0]) for layer in branch.readers if layer not in full}
    outputs: dict[nn.Linear, Tensor] = {}
    tried: tuple[list[Tensor], list[Tensor]] = [], []
    for reader in branch.readers:
        reader.register_forward_hook(partial(_note_output, outputs))
    for stream, gradient in zip(streams, gradients, strict=True):
        with torch.enable_grad():
            stream = stream.detach().requires_grad_()
            added = branch.writer(hidden := branch.hidden(normed := branch.norm(stream)))
        through, *at_readers = torch.autograd.grad(added, [stream, *outputs.values()], gradient)
        for moment, kept, x in zip((normed_moment, hidden_moment), tried, (normed, hidden), strict=True):
            moment.add(capped := x * caps(x))
            kept.append(_some(capped, len(streams)))
        removal += float((added * gradient).sum(1).square().sum())
        for layer, behind in (*zip(outputs, at_readers, strict=True), (branch.writer, gradient[None])):
            if layer in full:
                full[layer].add(behind[0, 1:])
            else:
                diagonals[layer] += behind[0, 1:].square().sum(0)
        gradient += through
    outputs.clear()
    moments = {layer: moment.of_gradients() for layer, moment in full.items()}
    rows = {layer: total / normed_moment.count for layer, total in diagonals.items()}
    rows |= {layer: row_costs(moment) for layer, moment in moments.items()}
    hidden_sizes = hidden_moment.square.diagonal() / hidden_moment.count
    writing = (moments[branch.writer] @ branch.writer.weight * branch.writer.weight).sum(0)
    units = (hidden_sizes * writing / 2).view(branch.decoder.units(branch.place.branch), -1).sum(1)
    found = {"units": units, "branch": torch.tensor(removal / normed_moment.count / 2)}
    columns = [Moments.of(moment.of_inputs()).costs for moment in (normed_moment, hidden_moment)]
    found |= _rescaled(branch, rows, columns, moments)
    inputs = torch.cat(tried[0]) / found["inputs"], torch.cat(tried[1]) / branch.by_column(found["hidden"])
    for name, layer in branch.by_full_name.items():
        damage = expected_damage(layer.weight, formats[name], rows[layer], columns[layer is branch.writer])
        curvature = partial(_curvature, layer, moments[layer].diagonal() if layer in moments else rows[layer])
        by_inputs = _damage_of_inputs(inputs[layer is branch.writer], formats[name], curvature)
        found[f"{name}.damage"] = torch.tensor(damage) + by_inputs
        if layer in moments:
            found[f"{name}.moment"] = moments[layer].bfloat16()
    return found


def _curvature(layer: nn.Linear, rows: Tensor, errors: Tensor) -> Tensor:
    return (errors @ layer.weight.T).square() @ rows


def _note_output(outputs: dict[nn.Linear, Tensor], layer: nn.Linear, inputs: object, output: Tensor) -> None:
    outputs[layer] = output


def _rescaled(
    branch: WorkingBranch,
    rows: dict[nn.Linear, Tensor],
    columns: list[Tensor],
    moments: dict[nn.Linear, Tensor],
) -> Tensors:
    """Rescale the branch's columns for the least damage, update the costs to match, and return the scales.

    A group's step grows with its weights, and a column's error costs less once its input is divided. The
    product is least at the fourth root of their ratio. Powers of two change no digit of any type of float.
    """

    def scales(costs: Tensor, sizes: Tensor) -> Tensor:
        octaves = (costs / sizes).log2().nan_to_num(0, 0, 0) / 4
        return 2 ** (octaves - octaves.median()).round().clamp(-_OCTAVES, _OCTAVES)

    def sizes_in(layer: nn.Linear) -> Tensor:
        return rows[layer] @ layer.weight.square()

    inputs, hidden = scales(columns[0], torch.stack([*map(sizes_in, branch.readers)]).sum(0)), torch.ones(1)
    columns[0] = columns[0] / inputs**2
    if name := branch.place.branch.feeder:
        feeder, units = branch.layers[name], branch.decoder.units(branch.place.branch)
        shape = units, -1, len(feeder.weight) // units  # several heads may read the same values
        hidden = scales(
            *(each.view(shape).sum(1).flatten() for each in (columns[1], sizes_in(branch.writer)))
        )
        columns[1] = columns[1] / branch.by_column(hidden) ** 2
        rows[feeder] = rows[feeder] * hidden**2
        if feeder in moments:
            moments[feeder] *= hidden[:, None] * hidden
    branch.rescale(inputs, hidden)
    return {"inputs": inputs, "hidden": hidden}
