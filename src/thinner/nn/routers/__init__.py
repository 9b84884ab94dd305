"""Routers decide, input by input, which of a model's work is done. `thinner.dynamic` trains them."""

from thinner.nn.routers.base import Router, check_static, router_of
from thinner.nn.routers.blocks import BlockGates, BlockPolicy
from thinner.nn.routers.capacity import Capacity
from thinner.nn.routers.channels import Boosting, Excitation
from thinner.nn.routers.exits import Cascade, Exits
from thinner.nn.routers.pixels import PixelGates
from thinner.nn.routers.routed import Features, RoutedModule

ROUTERS: dict[str, type[Router]] = {
    kind.__name__: kind
    for kind in (BlockGates, BlockPolicy, Boosting, Capacity, Cascade, Excitation, Exits, PixelGates)
}

__all__ = ["ROUTERS", "Cascade", "Features", "RoutedModule", "Router", "check_static", "router_of"]
