import ctypes
import mmap
import re
import subprocess
import sys
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from thinner.kernels import KERNELS
from thinner.kernels.codegen import driver, micro, schedule, tables, target
from thinner.kernels.convolutions import DenseSparse, SparseConv, Winograd, altered, in_runs
from thinner.kernels.layer import ACTIVATIONS, SparseLayer
from thinner.kernels.native import ops
from thinner.kernels.native.ops import Engine
from thinner.nn.sparse import Choice, Program, Step

PROPERTY = settings(
    max_examples=120, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(autouse=True)
def only_kernels(monkeypatch):
    monkeypatch.setattr(ops, "run_dense", lambda *_: pytest.fail("torch did the work"))
    torch.manual_seed(0)


@pytest.fixture(params=["512", "256", "128"])
def any_width(request, monkeypatch):
    monkeypatch.setenv("THINNER_VECTOR_BITS", request.param)


def fenced(size, at_end=True):
    """NaNs against a page whose touch ends the process."""
    pages = -(-4 * size // mmap.PAGESIZE) * mmap.PAGESIZE
    block = mmap.mmap(-1, pages + 2 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(block))
    for fence in (start, start + mmap.PAGESIZE + pages):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(mmap.PAGESIZE), 0)
    offset = mmap.PAGESIZE + (pages - 4 * size) * at_end
    return torch.frombuffer(block, dtype=torch.float32, count=size, offset=offset).fill_(torch.nan)


@pytest.fixture
def fences(monkeypatch):
    if sys.platform != "win32":
        monkeypatch.setattr(schedule, "arena", lambda size: fenced(size + schedule.MARGIN))
        monkeypatch.setattr(schedule, "lend", fenced)


def laid_out(x, form, at_end):
    """The same values with other strides, and nothing readable on one side."""
    strides = {
        "plain": x.stride(),
        "last": x.contiguous(memory_format=torch.channels_last).stride(),
        "turned": x.mT.contiguous().mT.stride(),
        "sliced": F.pad(x, (1, 2, 0, 1, 0, 1)).stride(),
        "planes": x.transpose(0, 1).contiguous().transpose(0, 1).stride(),
    }[form]
    size = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, strides, strict=True))
    return fenced(size, at_end).as_strided(x.shape, strides).copy_(x)


def layer_of(density=0.3, **fields):
    step = Step(layer="layer", **fields)
    weight = torch.randn(step.shape) * (torch.rand(step.shape) < density)
    return SparseLayer.of(step, weight, torch.randn(step.outputs)), weight


def run(layer, *inputs, spatial=True, layout="plain"):
    program = Program(arity=len(inputs), spatial=spatial, steps=(layer.step,), layout=layout)
    return Engine(program, [layer])(inputs)


def convolved(layer, weight, x):
    step, (rows, columns) = layer.step, layer.step.padding
    x = F.pad(x.double(), (*columns, *rows), step.border)
    return F.conv2d(x, weight.double(), layer.bias.double(), step.stride, 0, step.dilation, step.groups)


def assert_close(got, want, tolerance=2e-6):
    assert got.shape == want.shape
    assert (got - want).norm() <= tolerance * want.norm()


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


FORMS = st.sampled_from(["plain", "last", "turned", "sliced", "planes"])
DENSITIES = st.sampled_from([0.0, 0.02, 0.3, 1.0])


@PROPERTY
@given(
    data=st.data(),
    kernel=st.sampled_from(["sparse-conv", "sparse-panel"] * 3 + ["dense", "dense-onednn"]),
    window=st.fixed_dictionaries(
        {
            "kernel": pairs(1, 4),
            "stride": pairs(1, 2) | pairs(1, 5),
            "dilation": pairs(1, 2),
            "padding": st.tuples(pairs(0, 3), pairs(0, 3)),
            "border": st.sampled_from(["constant"] * 4 + ["reflect", "replicate", "circular"]),
        }
    )
    | st.just({}),
)
def test_any_convolution_equals_torchs(any_width, fences, data, kernel, window):
    groups, (inputs, outputs) = data.draw(st.sampled_from([1, 1, 3])), data.draw(pairs(1, 21))
    choice, adds = Choice(kernel=kernel, run=data.draw(st.sampled_from([1, 4]))), data.draw(st.booleans())
    sizes = {"inputs": groups * inputs, "outputs": groups * outputs, "groups": groups}
    layer, weight = layer_of(
        data.draw(DENSITIES), **sizes, **window, choice=choice, residual=1 if adds else None
    )
    x = torch.randn(data.draw(st.integers(1, 3)), groups * inputs, *data.draw(pairs(1, 23)))
    try:
        want = convolved(layer, weight, x)
    except RuntimeError:
        assume(False)
    operands = [x, torch.randn(want.shape)][: 1 + adds]
    given = [laid_out(each, data.draw(FORMS), data.draw(st.booleans())) for each in operands]
    layout = data.draw(st.sampled_from(["plain", "kept", "channels_last"]))
    assert_close(run(layer, *given, layout=layout), sum(operands[1:], want))
    assert all(map(torch.equal, given, operands))


@settings(PROPERTY, max_examples=40)
@given(sizes=pairs(1, 70), rows=pairs(1, 19), density=DENSITIES, turned=st.booleans())
def test_any_linear_layer_equals_torchs(any_width, fences, sizes, rows, density, turned):
    layer, weight = layer_of(density, inputs=sizes[0], outputs=sizes[1])
    x = laid_out(torch.randn(1, *rows, sizes[0]), "turned" if turned else "plain", True)
    got = run(layer, x, spatial=False)
    assert got.is_contiguous()
    assert_close(got, F.linear(x.double(), weight.flatten(1).double(), layer.bias.double()))


@settings(PROPERTY, max_examples=30)
@given(
    sizes=pairs(1, 9),
    sides=pairs(3, 21),
    padding=st.tuples(pairs(0, 2), pairs(0, 2)),
    run_=st.sampled_from([1, 4]),
)
def test_winograd_equals_a_convolution_on_odd_sizes_too(any_width, fences, sizes, sides, padding, run_):
    fields = {"kernel": (3, 3), "padding": padding, "choice": Choice(kernel="winograd", run=run_)}
    layer, weight = layer_of(0.7, inputs=sizes[0], outputs=sizes[1], **fields)
    x = torch.randn(2, sizes[0], *sides)
    assert_close(run(layer, laid_out(x, "plain", True)), convolved(layer, weight, x))


def test_winograd_multiplies_sixteen_times_a_tile():
    layer, _ = layer_of(1, inputs=5, outputs=7, kernel=(3, 3))
    kernel = Winograd(layer)
    assert kernel.products.values().nnz == 16 * 5 * 7
    assert all(set(np.abs(m.values().data)) == {1} for m in (kernel.spread, kernel.collect))  # only sums


def test_direct_convolution_multiplies_once_for_each_non_zero_and_place():
    layer, weight = layer_of(0.1, inputs=64, outputs=256, kernel=(3, 3))
    matrix = SparseConv(layer).matrix
    tables.divide(matrix, target.current(), 8, 1, True)
    (packed,) = matrix.packs.values()
    assert np.array_equal(np.sort(packed.values[packed.values != 0]), np.sort(weight[weight != 0]))
    assert packed.values.size < 1.1 * layer.step.nonzeros


@pytest.mark.parametrize("ninths", range(10))
def test_dsc_equals_a_convolution_at_every_threshold(ninths):
    choice = Choice(kernel="dsc", threshold=ninths / 9)
    step = Step(layer="l", inputs=6, outputs=10, kernel=(3, 3), choice=choice, residual=1, activation="relu")
    weight = torch.randn(step.shape) * (torch.rand(step.shape) < torch.rand(10, 6, 1, 1))
    layer, x, residual = (
        SparseLayer.of(step, weight, torch.randn(10)),
        torch.randn(2, 6, 9, 8),
        torch.randn(2, 10, 7, 6),
    )
    assert_close(run(layer, x, residual), (convolved(layer, weight, x) + residual).relu())
    kernel, counts = DenseSparse(layer), (weight != 0).sum((2, 3), keepdim=True)
    parts = {type(part): part.layer.weight() for part in (kernel.dense, kernel.rest) if part}
    assert torch.equal(parts.get(Winograd, 0 * weight), weight * (counts > ninths))
    assert torch.equal(parts.get(SparseConv, 0 * weight), weight * (counts <= ninths))


def test_runs_keep_the_heaviest_aligned_channels():
    weight = torch.tensor([[3.0, 0], [0, 1], [0, 0], [1, 0], [0, 2], [0, 0]]).view(6, 2, 1, 1)
    assert in_runs(weight, 2).flatten(1).tolist() == [[3, 0], [0, 0], [0, 0], [0, 0], [0, 2], [0, 0]]


@pytest.mark.parametrize("run_", [1, 2, 4])
def test_eight_bit_weights_give_what_their_rounding_gives(any_width, run_):
    exact, weight = layer_of(inputs=9, outputs=14, kernel=(3, 3), choice=Choice(run=run_))
    layer, x = altered(exact, 1, 8), torch.randn(1, 9, 8, 8)
    assert layer.values.dtype == torch.int8
    assert (layer.weight() - weight).abs().max() <= weight.abs().max() / 254 + 1e-6
    assert_close(run(layer, x), convolved(layer, layer.weight(), x))


@pytest.mark.parametrize("name", [*ACTIVATIONS, "leaky_relu"])
def test_activations_match_torch_and_keep_nan(name):
    x = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-1e30, -200, 200, 1e30, torch.nan])])
    layer = SparseLayer.identity(1).changed(activation=name, slope=0.2)
    got, want = run(layer, x.view(1, 1, 1, -1)).flatten().double(), layer.activate(x.double())
    assert ((got - want).abs() <= 5e-7 * x.abs().clamp(min=1))[:-1].all()
    assert got[-1].isnan()


def test_pooling_takes_the_maximum_of_negative_values_too(any_width):
    window = {"kernel": (3, 3), "stride": (2, 2), "padding": ((1, 1), (1, 1)), "border": "replicate"}
    x = torch.randn(2, 5, 13, 18) - 3
    for kernel in ("sparse-conv", "sparse-panel"):
        step = Step(inputs=5, outputs=5, groups=5, pools=True, choice=Choice(kernel=kernel), **window)
        layer = SparseLayer.of(step, torch.ones(step.shape))
        assert torch.equal(run(layer, x), F.max_pool2d(x, 3, 2, 1))


@pytest.mark.parametrize("kernel", list(KERNELS))
@pytest.mark.parametrize("threads", [1, 3])
def test_many_blocks_chunks_and_threads(fences, monkeypatch, kernel, threads):
    monkeypatch.setattr(driver, "threads", lambda: threads)
    fields = {
        "kernel": (3, 3),
        "padding": ((1, 1), (1, 1)),
        "choice": Choice(kernel=kernel),
        "activation": "relu",
    }
    layer, weight = layer_of(0.2 if kernel == "dsc" else 0.01, inputs=70, outputs=1100, **fields)
    x = torch.randn(1, 70, 9, 11)
    got = run(layer, x.contiguous(memory_format=torch.channels_last), layout="channels_last")
    assert_close(got, convolved(layer, weight, x).relu())


def test_the_slices_of_one_tensor_share_their_schedules():
    layer, weight = layer_of(inputs=4, outputs=4, kernel=(3, 3))
    sliced = Engine(Program(spatial=True, steps=(layer.step,)), [layer])
    for x in laid_out(torch.randn(12, 4, 5, 5), "plain", at_end=True).split(1):
        assert_close(sliced([x]), convolved(layer, weight, x))
    assert sliced._schedule.cache_info().misses == 2  # nothing may be read after the last


def test_a_result_is_not_overwritten_by_later_calls():
    layer, weight = layer_of(inputs=4, outputs=64)
    run_once = Engine(Program(spatial=True, steps=(layer.step,), layout="kept"), [layer])
    xs = torch.randn(4, 1, 4, 32, 32)
    views = [run_once([x])[0, :3] for x in xs]
    for x, view in zip(xs, views, strict=True):
        assert_close(view, convolved(layer, weight, x)[0, :3])


@pytest.mark.parametrize(
    ("triple", "features", "lanes", "instruction"),
    [
        ("aarch64-linux-gnu", "+neon", 4, r"fmla\s+v\d+\.4s"),
        ("x86_64-linux-gnu", "+avx2,+fma", 8, r"vfmadd\w+ps.*ymm"),
        ("x86_64-linux-gnu", "+avx512f", 16, r"vfmadd\w+ps.*zmm"),
    ],
)
def test_one_source_gives_vector_code_for_each_instruction_set(triple, features, lanes, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    other = replace(target.current(), triple=triple, cpu="", features=features, lanes=lanes)
    sources = (
        micro.multiply(lanes, 3, 1, False, False, False, "relu", 0.0),
        micro.gather(lanes, 2),
        micro.transpose(lanes),
    )
    texts = [other.machine().emit_assembly(target.optimized(source, other)) for source in sources]
    assert len(re.findall(instruction, texts[0])) == 3 * micro.ROWS


def test_code_comes_from_the_disk_unless_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("THINNER_CACHE", str(tmp_path))
    source, host = micro.gather(4, 1), target.current()
    target.load(source, host)
    (file,) = tmp_path.glob("kernels/*")
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    target.load(source, host)
    assert file.read_bytes() == whole
    monkeypatch.setattr(target, "optimized", None)
    assert target.load(source, host)


@pytest.mark.skipif(sys.platform == "win32", reason="files have no owner's id")
def test_code_of_another_user_or_under_another_name_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("THINNER_CACHE", str(tmp_path))
    sources, host, made = [micro.gather(4, step) for step in (1, 2)], target.current(), []
    monkeypatch.setattr(target, "optimized", lambda *a, real=target.optimized: made.append(1) or real(*a))
    for source in sources:
        target.load(source, host)
    first, second = tmp_path.glob("kernels/*")
    first.write_bytes(second.read_bytes())
    for source in sources:
        target.load(source, host)
    assert len(made) == 3
    monkeypatch.setattr("os.geteuid", lambda: first.stat().st_uid + 1)
    target.load(sources[0], host)
    assert len(made) == 4


def test_the_catalogue_does_not_import_numba():
    code = "import sys, thinner.kernels; assert not {'numba', 'llvmlite'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
