"""Routers decide, input by input, which of a model's work is done. `thinner.dynamic` trains them."""

# ruff: noqa: F401
from thinner.nn.routers.base import Features, RoutedModule, Router, check_static, router_of
from thinner.nn.routers.exits import Capacity, Cascade, Exits
from thinner.nn.routers.gates import BlockGates, BlockPolicy, Boosting, Excitation, PixelGates

ROUTERS: dict[str, type[Router]] = {
    kind.__name__: kind
    for kind in (BlockGates, BlockPolicy, Boosting, Capacity, Cascade, Excitation, Exits, PixelGates)
}
