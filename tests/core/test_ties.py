"""Finding tied weights."""

from torch import nn

from thinner.core.weights import Ties


def test_a_tied_weight_is_shared_but_a_module_used_twice_is_not():
    table, head, norm = nn.Embedding(9, 4), nn.Linear(4, 9), nn.BatchNorm1d(4, affine=False)
    head.weight = table.weight
    ties = Ties(nn.Sequential(table, head, head, norm, norm))
    assert ties.holders(table.weight) == {"0": table, "1": head}
    assert ties.is_shared(table.weight) and not ties.is_shared(head.bias)
    assert ties.aliases() == {"1.weight": "0.weight", "2.weight": "0.weight", "2.bias": "1.bias"}
    assert ties.aliases(buffers=True)["4.running_mean"] == "3.running_mean"
