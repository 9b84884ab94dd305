"""How the channel graph sees a compiled module's op."""

from math import prod

from thinner.graph import Flow, op_rule
from thinner.kernels.images import StepWindow
from thinner.nn.sparse import Program


@op_rule("thinner::run_program")
def run_program(flow: Flow) -> None:
    """Nothing in a program can be cut, and only its non-zeros count."""
    flow.freeze_inputs(why="it is compiled")
    flow.emit([None] * flow.out.ndim)
    program = Program.model_validate_json(flow["program"])
    shapes = [x.shape for x in flow["inputs"]]
    places: list[tuple[int, ...]] = [
        (prod(s[:-3]), *s[-2:]) if program.spatial else (1, 1, prod(s[:-1])) for s in shapes
    ]
    for step in program.steps:
        places.append(StepWindow.of(step).made(places[step.source]))
        flow.costs(times=step.nonzeros * prod(places[-1]) if step.layer else 0)
