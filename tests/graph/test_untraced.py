import torch
from torch import nn

import thinner

X = torch.linspace(-1, 1, 256).view(32, 8).sin()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, x, return_features=False, mask=None):
        features = self.encode(x) if mask is None else self.encode(x * mask)
        return features if return_features else self.head(features)

    def encode(self, x):
        return self.body(x).relu()

    def reset_head(self, classes):
        self.head = nn.Linear(16, classes)


def untraced(notes):
    return [note.partition(": ")[2].partition(". After")[0] for note in notes if "not traced" in note]


def test_the_report_lists_the_calls_that_were_not_traced():
    notes = thinner.compress(Net(), [X], macs=0.5).report.notes
    assert untraced(notes) == ["return_features=True, mask=..., encode()"]


def test_an_extra_example_keeps_its_path_and_takes_it_off_the_list():
    extra = [{"x": X, "return_features": True}]
    result = thinner.compress(Net(), [X], macs=0.6, extra_examples=extra)
    assert untraced(result.report.notes) == ["mask=..., encode()"]
    assert result.model(X, return_features=True).shape == (32, 16)


def test_the_default_is_a_path_too():
    assert untraced(thinner.analyze(Net(), (X, True, X)).notes) == ["return_features=False, encode()"]


def test_a_model_with_one_path_has_no_such_note():
    assert not untraced(thinner.analyze(Net().head, torch.randn(2, 16)).notes)
