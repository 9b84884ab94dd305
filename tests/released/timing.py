"""Made-up time for every runtime. This is the only file in the folder that knows private paths."""

from tests.backends.clocks import by_flops, kernel_times


def fake_time(patch, folder):
    """A model takes the time of its FLOPs, and an int8 file half of that."""
    from thinner.backends import Backend
    from thinner.backends.onnxruntime.backend import OnnxRuntime

    open_file = OnnxRuntime.open

    def open_timed(runtime, source, model, example):
        module, seconds = open_file(runtime, source, model, example), by_flops(model, example)
        module.stopwatch = lambda example: lambda: seconds / (2 if isinstance(source, bytes) else 1)
        return module

    patch.setenv("THINNER_CACHE", str(folder / "cache"))
    patch.setattr("thinner.core.timing._SECONDS", 0)
    patch.setattr("thinner.core.timing._CALLS", 1)
    patch.setattr("thinner.dynamic.tradeoff._PASSES", 1)
    patch.setattr("thinner.backends.contention._OWN_CORE", 0)
    patch.setattr("thinner.backends.contention.cores_are_free", lambda threads: True)
    patch.setattr(Backend, "_time", lambda self, model, example, device: by_flops(model, example))
    patch.setattr(OnnxRuntime, "open", open_timed)
    for runtime in (Backend, OnnxRuntime):
        patch.setattr(runtime, "time_kernel", kernel_times)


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
