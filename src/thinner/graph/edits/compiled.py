"""The edit that puts a program for the sparse kernels in the place of a module."""

from typing import Literal

from torch import nn

from thinner.graph.edits.base import Strict, replace_modules, settings_of
from thinner.nn.sparse import Compiled, Program


class Compile(Strict):
    """Replace a module, or the model itself, by a program whose weights are yet to be set."""

    edit: Literal["compile"] = "compile"
    module: str
    program: Program

    @property
    def size(self) -> int:
        """The number of its weights, with the zeros."""
        return sum(step.size for step in self.program.steps)

    def apply(self, model: nn.Module) -> None:
        old = model.get_submodule(self.module)
        new = Compiled(self.program).train(old.training)
        vars(new).update({key: value for key, value in settings_of(old).items() if not hasattr(new, key)})
        if old is model:
            ours = {key: value for key, value in vars(model).items() if key.startswith("_thinner_")}
            model.__class__, model.__dict__ = Compiled, vars(new) | ours
        else:
            replace_modules(model, {old: new})
