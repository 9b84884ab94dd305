"""Made-up time for every runtime. This is the only file in the folder that knows private paths."""

from tests.backends.clocks import make_up_time


def fake_time(patch, folder):
    """A model takes the time of its FLOPs, and a layer in int8 half of that."""
    make_up_time(patch, folder)
    patch.setattr("thinner.dynamic.tradeoff._PASSES", 1)
    patch.setattr("thinner.backends.contention.cores_are_free", lambda threads: True)


def fake_sparse_time(patch):
    """On top of `fake_time`, for linear layers: a non-zero costs twice what a dense kernel's weight does."""
    from thinner.backends import Backend
    from thinner.graph.costs import count_macs
    from thinner.kernels.native import installer, tuning
    from thinner.nn.sparse import Choice, Compiled

    def time(self, layer, shape):
        each = 1e-9 * shape[0] * shape[2] * shape[3]
        dense = Choice(kernel="dense") if layer.step.layer else None
        return tuning.StepTiming(
            Choice(), each * (2 * layer.step.nonzeros + 1), dense, each * layer.step.size
        )

    def seconds(self, model, example, device):
        if not isinstance(model, Compiled):
            return 1e-9 * count_macs(model, example)
        return sum(1e-9 * example.size * min(2 * step.nonzeros, step.size) for step in model.program.steps)

    patch.setattr(installer, "quickest", lambda *_: [2.0, 1.0])
    patch.setattr(tuning.Tuner, "time", time)
    patch.setattr(tuning.Tuner, "_change", lambda *_: 0)
    patch.setattr(Backend, "_time", seconds)
