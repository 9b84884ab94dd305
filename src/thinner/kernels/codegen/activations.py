"""Activations of a vector that is still in its register. NaN stays NaN."""

import math
from collections.abc import Callable, Sequence

from thinner.kernels.codegen.code import F32, I32, IrValue

_TAIL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
"""erfc(z) exp(z^2) in powers of 1 / (1 + 0.3275911 z), to 1.5e-7: Abramowitz and Stegun, 7.1.26."""


def _polynomial(x: IrValue, coefficients: Sequence[float]) -> IrValue:
    total = x.code.full(coefficients[0])
    for coefficient in coefficients[1:]:
        total = x.code.math("fmuladd", total, x, coefficient)
    return total


def _clamp(x: IrValue, low: float, high: float) -> IrValue:
    x = (x < low).choose(low, x)
    return (x > high).choose(high, x)


def _exp(x: IrValue) -> IrValue:
    """2^n e^r, with r under half of log 2 in size. The clamp keeps products with it from going subnormal."""
    x = _clamp(x, -60.0, 60.0)
    shifted = x.code.math("fmuladd", x, 1 / math.log(2), 1.5 * 2**23 + 127)  # its low bits hold n + 127
    rest = x.code.math("fmuladd", shifted - (1.5 * 2**23 + 127), -math.log(2), x)
    power = (shifted.cast("bitcast", I32) << 23).cast("bitcast", F32)
    return _polynomial(rest, [1 / math.factorial(k) for k in range(6, -1, -1)]) * power


def _over_one_plus_exp(top: IrValue, exponent: IrValue) -> IrValue:
    return top / (_exp(exponent) + 1.0)


def _gelu(x: IrValue) -> IrValue:
    code = x.code
    t = code.full(1) / code.math("fmuladd", code.math("fabs", x), 0.3275911 / math.sqrt(2), 1.0)
    tail = _polynomial(t, [c / 2 for c in _TAIL]) * _exp(x * x * -0.5)
    return x * (x < 0).choose(tail, code.full(1) - tail)


def _gelu_tanh(x: IrValue) -> IrValue:
    scale = -2 * math.sqrt(2 / math.pi)
    return _over_one_plus_exp(x, x * x.code.math("fmuladd", x * x, 0.044715 * scale, scale))


def _hardsigmoid(x: IrValue) -> IrValue:
    return _clamp(x + 3.0, 0.0, 6.0) * (1 / 6)


FORMULAS: dict[str, Callable[[IrValue, float], IrValue]] = {
    "identity": lambda x, _: x,
    "relu": lambda x, _: (x < 0).choose(0.0, x),
    "relu6": lambda x, _: _clamp(x, 0.0, 6.0),
    "leaky_relu": lambda x, slope: (x < 0).choose(x * slope, x),
    "gelu": lambda x, _: _gelu(x),
    "gelu_tanh": lambda x, _: _gelu_tanh(x),
    "silu": lambda x, _: _over_one_plus_exp(x, x * -1.0),
    "sigmoid": lambda x, _: _over_one_plus_exp(x.code.full(1), x * -1.0),
    "hardsigmoid": lambda x, _: _hardsigmoid(x),
    "hardswish": lambda x, _: x * _hardsigmoid(x),
}
"""Each takes the vector, and the slope of a leaky one."""
