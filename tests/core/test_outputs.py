from dataclasses import dataclass

import pytest
import torch

from thinner.core.batches import Batch
from thinner.core.nests import walk
from thinner.core.outputs import Outputs

SURE, LABELS = 9 * torch.eye(12), torch.arange(12)
FEATURES = torch.randn(12, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("output", "labels", "kinds", "guessed"),
    [
        (SURE / 100, LABELS, {"output": "logits"}, False),
        (SURE, None, {"output": "logits"}, True),
        (FEATURES, LABELS, {"output": "values"}, False),
        (FEATURES.index_fill(1, torch.tensor(3), 50), None, {"output": "values"}, False),
        (SURE, torch.randn(12, 12), {"output": "values"}, False),
        (SURE.softmax(-1), LABELS, {"output": "values"}, False),
        ((FEATURES, SURE), LABELS, {"0": "values", "1": "logits"}, False),
        ({"embedding": SURE}, None, {"embedding": "values"}, False),
        (
            {"logits": FEATURES, "boxes": SURE, "hidden_states": [SURE]},
            None,
            {"logits": "logits", "boxes": "values"},
            False,
        ),
    ],
)
def test_what_counts_as_logits(output, labels, kinds, guessed):
    outputs = Outputs.infer(output, Batch((SURE,), {}, labels))
    assert (outputs.kinds, outputs.guessed) == (kinds, guessed)


def test_tensors_are_found_in_plain_objects_but_not_in_caches():
    @dataclass
    class KeyCache:
        keys: torch.Tensor

    @dataclass
    class Answer:
        scores: list
        state: KeyCache

    assert [name for name, _ in walk(Answer([{"a": SURE}], KeyCache(SURE)))] == ["scores.0.a"]


def test_each_output_is_normalised_alone_and_padding_does_not_count():
    batch = Batch((), {"attention_mask": torch.tensor([[1, 1, 0]])})
    want = {"large": torch.full((1, 3, 2), 100.0), "small": torch.full((1, 4), 0.01)}
    got = {name: tensor * 1.1 for name, tensor in want.items()}
    got["large"][0, 2] = 0
    outputs = Outputs.infer(want, batch)
    assert outputs.damage(outputs.select(got, batch), outputs.select(want, batch)) == pytest.approx(
        0.01, rel=1e-4
    )
