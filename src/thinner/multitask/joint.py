"""The networks of tasks that were trained together."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, first_problem
from thinner.core.forward import SignatureOf
from thinner.core.state import clone, seeded
from thinner.core.torch_private import tree_map_only
from thinner.graph.edits.base import Strict
from thinner.graph.saving import store
from thinner.graph.saving.manifest import MANIFEST, read_manifest
from thinner.multitask.backbone import Backbone, Head
from thinner.multitask.handlers import HandledForward, disallow_handlers, handling
from thinner.multitask.names import check_new, index_of
from thinner.multitask.sharing import JointMethod
from thinner.multitask.wrappers import Rewired
from thinner.registry import make_method
from thinner.training import TrainingSummary


class JointDesign(Strict):
    """What builds a `Joint` again from the backbone and the heads."""

    method: str
    options: dict[str, Any]
    tasks: list[str]
    head: str | None
    domains: bool
    """Whether each task has its own inputs, and so its own running statistics."""

    @property
    def joint_method(self) -> JointMethod:
        """The method with its options."""
        return make_method(self.method, JointMethod, "multitask", options=self.options)


class Joint(nn.Module):
    """The result of `train_jointly`: a module that returns every task's output by name.

    `joint[name]` is one task's network.
    """

    summary: TrainingSummary | None = None

    def __init__(self, backbone: Backbone, heads: Mapping[str, Head], design: JointDesign) -> None:
        super().__init__()
        nets = design.joint_method.build(backbone, heads)
        self.networks = nn.ModuleList(clone(n, share_weights=True) if design.domains else n for n in nets)
        self.design = design
        SignatureOf(self, backbone.model).install()
        self.eval()

    @property
    def names(self) -> list[str]:
        """The names of the tasks."""
        return list(self.design.tasks)

    def __getitem__(self, name: str) -> nn.Module:
        return self.networks[index_of(name, self.design.tasks)]

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        outputs: dict[nn.Module, Any] = {}

        def once(module: nn.Module, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
            if module not in outputs:
                outputs[module] = proceed(*args, **kwargs)
            return tree_map_only(Tensor, Tensor.clone, outputs[module])  # an in-place op may follow

        shared = () if self.design.domains else filter(HandledForward.find, self.modules())
        with handling({module: partial(once, module) for module in shared}):
            return {name: Batch(args, kwargs).run(self[name]) for name in self.design.tasks}

    def fuse(self, name: str) -> nn.Module:
        """Return one task as a plain model of the backbone's class, in eval mode."""
        if isinstance(self[name], Rewired):
            raise ThinnerError(
                f"A {self.design.method} task has connections that the backbone lacks, so it does not fuse. "
                "Use joint[name] as it is, or train with 'mtl-baselines'."
            )
        plain = clone(self[name]).eval()
        disallow_handlers(plain)
        self.design.joint_method.make_plain(plain)
        return plain

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write all the tasks as `thinner.save` does, with each shared weight once."""
        store.save(self, folder, overwrite=overwrite, source={"config": self.design.model_dump(mode="json")})

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], backbone: nn.Module, heads: Mapping[str, Head], example: Any
    ) -> "Joint":
        """Rebuild saved tasks from a backbone and heads like the first ones, whose weights do not matter."""
        try:
            design = JointDesign.model_validate((read_manifest(folder).source or {}).get("config"))
        except ValidationError as error:
            raise ThinnerError(
                f"{Path(folder, MANIFEST)} describes no joint tasks ({first_problem(error)}). "
                "Name a folder that Joint.save wrote."
            ) from error
        if sorted(design.tasks) != sorted(heads):
            raise ThinnerError(
                f"{folder} holds the tasks {design.tasks}. Pass a head for each, and no other."
            )
        with seeded(0):
            base = make_backbone(backbone, heads, example, design.head)
            joint = cls(base, {name: heads[name] for name in design.tasks}, design)
            design.joint_method.reshape(list(joint.networks), base)
        loaded: Any = store.load(folder, joint)
        return loaded


def check_heads(heads: Mapping[str, Head]) -> None:
    """Refuse anything but at least two named heads."""
    if not isinstance(heads, Mapping) or len(heads) < 2:
        raise ThinnerError("heads must map two or more task names to a number of outputs or a module each.")
    for name in heads:
        check_new(name, ())


def make_backbone(model: nn.Module, heads: Mapping[str, Head], example: Any, head: str | None) -> Backbone:
    """Analyze the backbone. Heads that are modules read its output, unless `head` names their place."""
    whole = head is None and any(isinstance(each, nn.Module) for each in heads.values())
    return Backbone(model, example, head, whole=whole)
