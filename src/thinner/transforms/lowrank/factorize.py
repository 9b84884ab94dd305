"""Replacing a layer of a model by the factors of a low-rank form."""

from dataclasses import replace

import numpy as np
from torch import nn

from thinner.calibration.moments import Moments
from thinner.graph.costs import Stage
from thinner.graph.edits import Factor, Factorize, apply_edits
from thinner.graph.edits.primitives import FactorizeTable
from thinner.graph.edits.substitutions import set_table
from thinner.graph.layers import Layer, Table
from thinner.transforms.lowrank.form import Factorization, Forms


def analyse(model: nn.Module, layer: Layer, moments: Moments) -> Forms:
    """Return the low-rank forms of the layer's present weight."""
    return Forms(layer.matrix(model).to(moments.mean, copy=True).contiguous(), moments, layer.window)


def blank(layer: Layer, stages: list[Stage]) -> Factorize | FactorizeTable:
    """Return the edit that replaces the layer's module by stages whose weights are yet to be set."""
    if isinstance(layer, Table):
        return FactorizeTable(weight=layer.weight, rank=stages[0].outputs)
    factors = [
        Factor(
            inputs=stage.inputs,
            outputs=stage.outputs,
            groups=stage.inputs if stage.depthwise else 1,
            bias=bool(layer.bias) and index == len(stages) - 1,
            **stage.window._asdict(),
        )
        for index, stage in enumerate(stages)
    ]
    return Factorize(module=layer.name, factors=factors)


def factorize(model: nn.Module, layer: Layer, form: Factorization, rank: int) -> Layer:
    """Replace the layer's module by factors, in place, keeping its mean output. Return the last factor."""
    factors, stages = form.factors(rank), form.stages(form.whole, rank)
    if isinstance(layer, Table):
        set_table(model, layer.weight, *factors)
        return layer
    bias = model.get_parameter(layer.bias) if layer.bias else None
    apply_edits(model, [blank(layer, stages)])
    for index, (stage, factor) in enumerate(zip(stages, factors, strict=True)):
        name = f"{layer.name}.{index}"
        last = replace(
            layer,
            weight=f"{name}.weight",
            transposed=False,
            window=stage.window,
            inputs=np.arange(stage.inputs),
        )
        last.set_matrix(model, factor)
    if bias is not None:
        last = replace(last, bias=f"{name}.bias")
        model.get_parameter(f"{name}.bias").requires_grad_(bias.requires_grad).detach().copy_(bias.detach())
    last.shift(model, (form.weight - form.product(factors)) @ form.moments.mean)
    return last
