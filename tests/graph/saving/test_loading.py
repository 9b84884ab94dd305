"""A model loads equal to the saved one, or is refused. A right load is never refused."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import thinner
from tests.compression.models import Net, noise, sentences, trained, transformer, unlabelled
from thinner import ThinnerError
from thinner.core.state import seeded

X = noise(8, 6)[0]


class Small(nn.Module):
    def __init__(self, activation=F.relu):
        super().__init__()
        self.first, self.head, self.activation = nn.Linear(6, 16), nn.Linear(16, 3), activation

    def forward(self, x):
        return self.head(self.activation(self.first(x)))


class Extra(Small):
    """Its extra state is in no attribute that holds a tensor."""

    def __init__(self):
        super().__init__()
        self.gain, self.shift = float(torch.rand(())), np.random.rand(3).astype("f4")

    def get_extra_state(self):
        return {"gain": self.gain, 0: (self.shift, torch.ones(2), b"a", float("inf"), {np.float32(1)})}

    def set_extra_state(self, state):
        self.gain, (self.shift, *self.rest) = state["gain"], state[0]

    def forward(self, x):
        return super().forward(x) * self.gain + torch.from_numpy(self.shift)


class Opaque(Small):
    def __init__(self, gain=1):
        super().__init__()
        self.gain = Fraction(gain)

    def get_extra_state(self):
        return self.gain

    def forward(self, x):
        return super().forward(x) * float(self.gain)


class Plain(Small):
    def __init__(self):
        super().__init__()
        self.mean, self.more = torch.randn(6), {"order": [torch.randperm(3)]}

    def forward(self, x):
        return super().forward(x - self.mean)[:, self.more["order"][0]]


class Pair(Small):
    """No guess gives it an input."""

    def __init__(self, activation=F.relu):
        super().__init__(activation)
        self.offset = torch.randn(3)

    def forward(self, x, y):
        return super().forward(x * y) + self.offset


class Classes(Small):
    def forward(self, x):
        return (super().forward(x) + torch.tensor([99.0, 0, 0])).argmax(1)


class Hoarder(Small):
    def __init__(self):
        super().__init__()
        self.last, self.history, self.example = None, [], X * 2

    def forward(self, x):
        self.last = x
        self.history.append(x + 1)
        return super().forward(x)


class Stateful(Small):
    def __init__(self):
        super().__init__()
        self.state = torch.zeros(3)

    def forward(self, x):
        self.state = (y := super().forward(x) + self.state).mean(0).detach()
        return y


class Gridded(nn.Module):
    """It caches a grid by the input's shape."""

    def __init__(self):
        super().__init__()
        self.conv, self.shape, self.grid = nn.Conv2d(1, 2, 1), None, torch.empty(0)

    def forward(self, x):
        if x.shape[2:] != self.shape:
            self.shape, self.grid = x.shape[2:], torch.arange(x.shape[3]) * 0.1
        return self.conv(x) + self.grid


class Sampling(Small):
    def forward(self, x):
        return {"mean": (y := super().forward(x)), "sample": y + torch.randn_like(y)}


def manifest(folder):
    return json.loads((folder / "plan.json").read_text())


@pytest.mark.parametrize("kind", [Extra, Plain, Stateful])
@pytest.mark.parametrize("pruned", [False, True])
def test_state_beside_the_weights_comes_back(kind, pruned, tmp_path):
    model = thinner.prune(kind(), X, 0.5) if pruned else kind()
    model(X)
    thinner.save(model, tmp_path)
    assert torch.equal(thinner.load(tmp_path, kind())(X), model(X))


def test_extra_state_keeps_its_types(tmp_path):
    thinner.save(Extra(), tmp_path)
    ones, *rest = thinner.load(tmp_path, Extra()).rest
    assert torch.equal(ones, torch.ones(2)) and rest == [b"a", float("inf"), {1}]


def test_extra_state_that_only_a_pickle_could_hold_is_checked_by_the_probe(tmp_path):
    thinner.save(model := Opaque(2), tmp_path)
    assert torch.equal(thinner.load(tmp_path, Opaque(2))(X), model(X))
    with pytest.raises(ThinnerError, match="on a probe of noise"):
        thinner.load(tmp_path, Opaque(3))
    model.forward = lambda x, y: x
    with pytest.raises(ThinnerError, match="holds a Fraction"):
        thinner.save(model, tmp_path / "other")


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        (F.relu, F.gelu),
        (F.relu, F.relu6),
        (F.gelu, F.silu),
        (nn.ReLU(), torch.tanh),
        (nn.ReLU(), nn.SiLU()),
        (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)),
    ],
)
@pytest.mark.parametrize("kind", [Small, Classes])
def test_another_activation_is_refused(kind, saved, given, tmp_path):
    with seeded(0):
        thinner.save(kind(saved), tmp_path)
    with pytest.raises(ThinnerError, match="one with other settings"):
        thinner.load(tmp_path, kind(given))
    assert thinner.load(tmp_path, kind(given), verify=False)(X).shape == kind(saved)(X).shape
    thinner.load(tmp_path, kind(saved))


def test_the_form_of_the_inputs_travels_with_a_model_or_is_given(tmp_path):
    thinner.save(thinner.prune(Pair(), (X, X), 0.5), tmp_path / "pruned")
    thinner.save(Pair(), tmp_path / "given", example=(X, X))
    thinner.save(thinner.load(tmp_path / "given", Pair()), tmp_path / "again")
    for name in ("pruned", "given", "again"):
        with pytest.raises(ThinnerError, match="on a probe of noise"):
            thinner.load(tmp_path / name, Pair(F.gelu))


def test_without_a_probe_tensors_come_back_and_layers_are_compared(tmp_path):
    thinner.save(model := Pair(nn.ReLU()), tmp_path)
    assert manifest(tmp_path)["probe"] is None
    assert torch.equal(thinner.load(tmp_path, Pair(nn.ReLU(inplace=True)))(X, X), model(X, X))
    with pytest.raises(ThinnerError, match="was ReLU there and is GELU here"):
        thinner.load(tmp_path, Pair(nn.GELU()))


def test_a_folder_holds_nothing_of_the_data(tmp_path):
    with seeded(0):
        model = Hoarder()
    for name, x in (("one", X), ("other", 5 * X.flip(0))):
        model(x)
        model.example = x
        thinner.save(model, tmp_path / name, example=x)
    assert manifest(tmp_path / "one") == manifest(tmp_path / "other")
    assert torch.equal(thinner.load(tmp_path / "one", Hoarder())(X), model(X))


def test_a_cache_does_not_come_back_without_its_key(tmp_path):
    model, other, x = Gridded(), Gridded(), torch.ones(1, 1, 5, 5)
    model(torch.ones(2, 1, 32, 32))
    other(x)
    thinner.save(model, tmp_path)
    assert torch.equal(thinner.load(tmp_path, other)(x), model(x))


def test_random_outputs_are_left_out_of_the_probe(tmp_path):
    model, state = Sampling(), torch.get_rng_state()
    thinner.save(model, tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    assert list(manifest(tmp_path)["probe"]["answers"]) == ["mean"]
    assert torch.equal(thinner.load(tmp_path, Sampling())(X)["mean"], model(X)["mean"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_right_load_passes_in_any_dtype_and_setting(dtype, tmp_path):
    model = thinner.prune(trained(), unlabelled()[0], 0.5).to(dtype).train()
    thinner.save(model, tmp_path)
    assert manifest(tmp_path)["probe"]
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("meta"):
            empty = Net()
        for instance in (Net(), Net().half(), Net().to(memory_format=torch.channels_last), empty):
            with torch.autocast("cpu"), torch.inference_mode():
                loaded = thinner.load(tmp_path, instance)
            assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_stride=False)
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)


def test_a_transformer_loads_with_other_kernels_and_not_with_other_maths(tmp_path):
    def bert(**settings):
        return transformer("BertForSequenceClassification", intermediate_size=64, **settings)

    thinner.save(thinner.prune(bert(), sentences()[0], 0.5).bfloat16(), tmp_path)
    thinner.load(tmp_path, bert(attn_implementation="eager", hidden_dropout_prob=0.3))
    with pytest.raises(ThinnerError, match="other settings"):
        thinner.load(tmp_path, bert(hidden_act="relu"))


def test_an_order_that_rounding_decides_is_left_out_of_the_probe(tmp_path):
    class Tied(Small):
        def forward(self, x):
            scores = super().forward(x[:1].expand(32, -1))[:, 0]
            return {"scores": scores, "places": scores.argsort() / 3}

    thinner.save(Tied(), tmp_path)
    assert list(manifest(tmp_path)["probe"]["answers"]) == ["scores"]


def test_an_op_without_float64_is_probed(tmp_path):
    def experts(**settings):
        return transformer("MixtralForCausalLM", intermediate_size=32, num_key_value_heads=2, **settings)

    thinner.save(experts(), tmp_path)
    thinner.load(tmp_path, experts())
    with pytest.raises(ThinnerError, match="on a probe of noise"):
        thinner.load(tmp_path, experts(num_experts_per_tok=1))


def test_a_recurrent_model_is_probed(tmp_path):
    thinner.save(nn.RNN(4, 6), tmp_path)
    thinner.load(tmp_path, nn.RNN(4, 6))
    with pytest.raises(ThinnerError, match="on a probe of noise"):
        thinner.load(tmp_path, nn.RNN(4, 6, nonlinearity="relu"))


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "head", nn.Linear(8, 5)),
        lambda model: setattr(model, "activation", nn.PReLU()),
        lambda model: setattr(model.head, "bias", None),
    ],
)
def test_a_save_that_would_not_load_is_refused(change, again, tmp_path):
    thinner.save(model := thinner.prune(Small(), X, 0.5), tmp_path)
    want = model(X)
    change(model)
    with pytest.raises(ThinnerError, match="would not load"):
        thinner.save(thinner.prune(model, X, 0.5) if again else model, tmp_path, overwrite=True)
    assert torch.equal(thinner.load(tmp_path, Small())(X), want)


def test_a_model_without_values_is_not_saved(tmp_path):
    with pytest.raises(ThinnerError, match="holds no values"):
        thinner.save(Small().to("meta"), tmp_path)
