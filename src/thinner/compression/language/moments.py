"""Second moments of a layer's inputs and gradients, summed text by text."""

import torch
from torch import Tensor

_USUAL = 4.0
"""A token counts for no more than one that is so many times as large as the median."""
_INPUT_DAMPING, _GRADIENT_DAMPING = 0.01, 0.1


class SecondMoment:
    """The mean of x x^T over tokens and, if they come with errors e, that of x e^T."""

    def __init__(self) -> None:
        self.count = 0
        self.square: Tensor = torch.empty(0)
        self.cross: Tensor = torch.empty(0)

    def add(self, rows: Tensor, errors: Tensor | None = None) -> None:
        """Count one text's tokens."""
        if not self.count:
            self.square = rows.new_zeros(rows.shape[1], rows.shape[1])
            self.cross = rows.new_zeros(rows.shape[1], 0 if errors is None else errors.shape[1])
        self.count += len(rows)
        self.square.addmm_(rows.T, rows)
        if errors is not None:
            self.cross.addmm_(rows.T, errors)

    def of_inputs(self) -> Tensor:
        """Finish, and return the moment with a little damping, and more where tokens are few."""
        return self._damped(min(len(self.square) / (4 * self.count), 1), _INPUT_DAMPING)

    def of_gradients(self) -> Tensor:
        """Finish, and return the moment with more damping, since a few tokens have most of the gradient."""
        return self._damped(_GRADIENT_DAMPING + min(len(self.square) / self.count, 1), _GRADIENT_DAMPING)

    def _damped(self, own: float, shared: float) -> Tensor:
        self.cross /= self.count
        diagonal = self.square.div_(self.count).diagonal()
        typical = diagonal.mean().minimum(10 * diagonal.median()) + 1e-6 * diagonal.mean()
        diagonal += own * diagonal + shared * typical + 1e-20
        return self.square


def caps(rows: Tensor) -> Tensor:
    """Return a factor for each token that brings huge ones down, as the first of a text often is."""
    sizes = rows.norm(dim=1, keepdim=True)
    return (_USUAL * sizes.median() / sizes).nan_to_num(1).clamp(max=1)
