"""ATen's pointwise operators in the engines' operations. Each takes its schema's arguments in order.

A tensor is an `Expr`, a bool is 0 or 1, and a scalar is a Python number. Where an operator's derivative is not that of
its formula at some edge, or would be less accurate, it has its own.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from torch_rnn._scan.lowering.expressions import Expr, Term


def _with_slope(y: Expr, x: Expr, share: Callable[[Expr], Expr]) -> Expr:
    return y.with_gradient([x], lambda g: [share(g)])


@functools.cache
def _slope_at_zero(function: Callable[..., torch.Tensor], *others: float, as_tensors: bool = False) -> float:
    """Releases of torch differ in who takes the gradient at some ties."""
    with torch.enable_grad():
        x = torch.zeros((), dtype=torch.float64, device="cpu", requires_grad=True)
        y = function(x, *(x.new_tensor(each) if as_tensors else each for each in others))
        return float(torch.autograd.grad(y, x)[0])


def _is_nan(x: Expr) -> Expr:
    return x.ne(x)


def _both(a: Term, b: Term) -> tuple[Expr, Expr]:
    """One may be a number."""
    pool = next(each.pool for each in (a, b) if isinstance(each, Expr))
    return pool.of(a), pool.of(b)


def _reciprocal_root(x: Expr) -> Expr:
    y = 1 / x.sqrt()
    return _with_slope(y, x, lambda g: g * (-0.5 * (y * y * y)))


def _power(x: Term, exponent: Term) -> Expr:
    if isinstance(exponent, Expr) or not isinstance(x, Expr):
        x, exponent = _both(x, exponent)
        return x.pow(exponent)
    plain: dict[float, Callable[[], Expr]] = {
        0: lambda: x.pool.of(1),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        4: lambda: (x * x) * (x * x),
        0.5: x.sqrt,
        -0.5: lambda: 1 / x.sqrt(),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    y = plain[exponent]() if exponent in plain else x.pow(exponent)
    if exponent == 0:
        return _with_slope(y, x, lambda _: x.pool.of(0))
    return y if exponent == 1 else _with_slope(y, x, lambda g: g * (exponent * _power(x, exponent - 1)))


def _clamp(x: Expr, low: Term | None, high: Term | None) -> Expr:
    y = x if low is None else x.maximum(low)
    y = y if high is None else y.minimum(high)
    at_edge = _slope_at_zero(torch.clamp, 0, as_tensors=isinstance(low, Expr) or isinstance(high, Expr))
    if at_edge == 0.5 and (low is None or high is None):
        return y
    a, b = (x.pool.of(default if bound is None else bound) for bound, default in ((low, -math.inf), (high, math.inf)))

    def shares(g: Expr) -> list[Expr]:
        if at_edge == 0.5:
            ordered, half = a < b, g * 0.5
            own = (x < a).maximum(x > b).where(0, (x.eq(a).maximum(x.eq(b)) * ordered).where(half, g))
            of_low, of_high = (x < a).where(g, x.eq(a).where(half, 0)), (x > b).where(g, x.eq(b).where(half, 0))
            return [
                own,
                ordered.where(of_low, (a.eq(b) * (x < a)).where(g, 0)),
                ordered.where(of_high, (b < a).maximum(x > b).where(g, 0)),
            ]
        above, below = (x >= a, x <= b) if at_edge == 1 else (x > a, x < b)
        inside = above if high is None else below if low is None else above * below
        is_raised = x < a if high is None else (x < a) * (a < b)
        return [inside.where(g, 0), is_raised.where(g, 0), (x > b).maximum(b < a).where(g, 0)]

    return y.with_gradient([x, a, b], shares)


def _ignoring_nan(a: Expr, b: Expr, a_wins: Expr) -> Expr:
    takes_a, at_tie = a_wins.maximum(_is_nan(b)), _slope_at_zero(torch.fmax, 0, as_tensors=True)

    def shares(g: Expr) -> list[Expr]:
        return [a.eq(b).where(g * at_tie, takes_a.where(g, 0)), a.eq(b).where(g * (1 - at_tie), takes_a.where(0, g))]

    return takes_a.where(a, b).with_gradient([a, b], shares)


def _hypot(a: Expr, b: Expr) -> Expr:
    """Without the squares' overflow."""
    large, small = a.abs().maximum(b.abs()), a.abs().minimum(b.abs())
    ratio = large.eq(0).where(0, small / large)
    y = a.abs().eq(math.inf).maximum(b.abs().eq(math.inf)).where(math.inf, large * (1 + ratio * ratio).sqrt())
    return y.with_gradient([a, b], lambda g: [g * a / y, g * b / y])


def _sign_bit(x: Expr) -> Expr:
    return (x < 0).maximum(1 / x < 0)


def _copy_sign(x: Expr, other: Term) -> Expr:
    y = _sign_bit(x.pool.of(other)).where(-x.abs(), x.abs())
    return _with_slope(y, x, lambda g: g * x.eq(0).where(0, y / x))


def _sinc(x: Expr) -> Expr:
    angle = x * math.pi
    y = x.eq(0).where(1, angle.sin() / angle)
    return _with_slope(
        y, x, lambda g: (x * angle).eq(0).where(0, g * (angle * angle.cos() - angle.sin()) / (x * angle))
    )


def _prelu(x: Expr, slope: Expr) -> Expr:
    y = (x > 0).where(x, x * slope)
    return y.with_gradient([x, slope], lambda g: [(x > 0).where(g, g * slope), (x > 0).where(0, g * x)])


def _mish(x: Expr) -> Expr:
    gate = _softplus(x).tanh()
    return _with_slope(x * gate, x, lambda g: g * (gate + x * (x.sigmoid() * (1 - gate * gate))))


def _lerp(a: Expr, b: Expr, share: Term) -> Expr:
    w = a.pool.of(share)
    y = (w.abs() < 0.5).where(a + w * (b - a), b - (b - a) * (1 - w))
    return y.with_gradient([a, b, w], lambda g: [g * (1 - w), g * w, g * (b - a)])


def _remainder(a: Term, b: Term) -> Expr:
    x, divisor = _both(a, b)
    rest = x.fmod(divisor)
    y = (rest.ne(0) * (rest < 0).ne(divisor < 0)).where(rest + divisor, rest)
    return y.with_gradient([x, divisor], lambda g: [g, -g * _floor_divide(x, divisor)])


def _floor_divide(a: Expr, b: Term) -> Expr:
    """From the exact remainder, since a / b may round up to a whole number."""
    divisor, rest = a.pool.of(b), a.fmod(b)
    quotient = (a - rest) / divisor - rest.ne(0) * (rest < 0).ne(divisor < 0)
    return divisor.eq(0).where(a / divisor, quotient.round()).detach()


def _divide(a: Expr, b: Term, rounding: str | None = None) -> Expr:
    return _floor_divide(a, b) if rounding == "floor" else (a / b).trunc() if rounding == "trunc" else a / b


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    z = x * beta
    y = (z > threshold).where(x, z.exp().log1p() / beta)
    return _with_slope(y, x, lambda g: (z > threshold).where(g, g * z.sigmoid()))


def _log_sigmoid(x: Expr) -> Expr:
    small = (-x.abs()).exp()
    return _with_slope(x.minimum(0) - small.log1p(), x, lambda g: g * ((x < 0).where(1, small) / (1 + small)))


def _elu(x: Expr, alpha: float, scale: float = 1, input_scale: float = 1) -> Expr:
    y = (x > 0).where(x * scale, (x * input_scale).expm1() * (alpha * scale))
    return _with_slope(
        y, x, lambda g: (x <= 0).where(g * (alpha * scale * input_scale) * (x * input_scale).exp(), g * scale)
    )


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _silu(x: Expr) -> Expr:
    gate = x.sigmoid()
    return _with_slope(x * gate, x, lambda g: g * gate * (1 + x * (1 - gate)))


def _hard_sigmoid(x: Expr) -> Expr:
    y, slope = (x + 3).maximum(0).minimum(6) / 6, _slope_at_zero(F.hardsigmoid)  # which may have float32's bits
    return _with_slope(y, x, lambda g: ((x > -3) * (x < 3)).where(g * slope, 0))


def _hard_swish(x: Expr) -> Expr:
    return _with_slope(x * _hard_sigmoid(x), x, lambda g: (x <= -3).where(0, (x < 3).where(g * (x / 3 + 0.5), g)))


def _hard_tanh(x: Expr, low: float, high: float) -> Expr:
    return _with_slope(x.maximum(low).minimum(high), x, lambda g: (x <= low).maximum(x >= high).where(0, g))


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    y = (a.eq(b) * a.abs().eq(math.inf)).where(a, a.maximum(b) + (-(a - b).abs()).exp().log1p())
    return y.with_gradient([a, b], lambda g: [g * (a - b).sigmoid(), g * (b - a).sigmoid()])


def _logit(x: Expr, margin: float | None) -> Expr:
    low = margin or 0
    inside = x if margin is None else x.maximum(low).minimum(1 - low)
    outside = math.nan if margin is None else 0
    return _with_slope(
        (inside / (1 - inside)).log(), x, lambda g: (x < low).maximum(x > 1 - low).where(outside, g / (x * (1 - x)))
    )


def _x_log_y(a: Term, b: Term) -> Expr:
    x, y = _both(a, b)
    value = (x.eq(0) * y.eq(y)).where(0, x * y.log())
    return value.with_gradient([x, y], lambda g: [(x.eq(0) * (y <= 0)).where(0, g * y.log()), g * x / y])


def _entropy(x: Expr) -> Expr:
    y = (x < 0).where(-math.inf, x.eq(0).where(0, -x * x.log()))
    return _with_slope(y, x, lambda g: -g * (1 + x.log()))


def nan_to_num(x: Expr, nan: float | None, high: float, low: float) -> Expr:
    y = _is_nan(x).where(nan or 0, x.eq(math.inf).where(high, x.eq(-math.inf).where(low, x)))
    return _with_slope(y, x, lambda g: g * (x.abs() < math.inf))


def _round(x: Expr, decimals: int = 0) -> Expr:
    return (
        (x * 10.0**decimals).round() / 10.0**decimals
        if decimals >= 0
        else (x / 10.0**-decimals).round() * 10.0**-decimals
    )


def _same(op: str) -> Callable[..., Expr]:
    return lambda x, *others: x.pool.apply(op, x, *others)


_OWN = """neg abs sign sqrt exp expm1 log log1p sin cos tan tanh sigmoid erf erfc atan asin acos sinh cosh asinh acosh
atanh floor ceil trunc relu mul minimum maximum fmod atan2 where lt le eq ne"""

OPERATORS: dict[str, Callable[..., Expr]] = {
    **{op: _same(op) for op in _OWN.split()},
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "lerp": _lerp,
    "pow": _power,
    "reciprocal": lambda x: _power(x, -1),
    "rsqrt": _reciprocal_root,
    "hypot": _hypot,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "sinc": _sinc,
    "signbit": _sign_bit,
    "copysign": _copy_sign,
    "exp2": lambda x: _power(2, x),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "logit": _logit,
    "logaddexp": _log_add_exp,
    "xlogy": _x_log_y,
    "special_entr": _entropy,
    "sgn": _same("sign"),
    "round": _round,
    "frac": lambda x: x - x.trunc(),
    "heaviside": lambda x, at_zero: x.eq(0).where(at_zero, x > 0).detach(),
    "fmax": lambda a, b: _ignoring_nan(a, b, a >= b),
    "fmin": lambda a, b: _ignoring_nan(a, b, a <= b),
    "clamp": _clamp,
    "clamp_min": lambda x, low: _clamp(x, low, None),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "nan_to_num": nan_to_num,
    "isnan": _is_nan,
    "isinf": lambda x: x.abs().eq(math.inf),
    "isposinf": lambda x: x.eq(math.inf),
    "isneginf": lambda x: x.eq(-math.inf),
    "logical_not": lambda x: x.eq(0),
    "logical_and": lambda a, b: a.ne(0) * a.pool.of(b).ne(0),
    "logical_or": lambda a, b: a.ne(0).maximum(a.pool.of(b).ne(0)),
    "logical_xor": lambda a, b: a.ne(0).ne(a.pool.of(b).ne(0)),
    "detach": Expr.detach,
    "softplus": _softplus,
    "log_sigmoid": _log_sigmoid,
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": _silu,
    "mish": _mish,
    "leaky_relu": lambda x, slope: (x > 0).where(x, x * slope),
    "_prelu_kernel": _prelu,
    "threshold": lambda x, bound, value: (x <= bound).where(value, x),
    "hardtanh": _hard_tanh,
    "hardsigmoid": _hard_sigmoid,
    "hardswish": _hard_swish,
    "hardshrink": lambda x, bound: (x.abs() <= bound).where(0, x),
    "softshrink": lambda x, bound: (x.abs() <= bound).where(0, x - x.sign() * bound),
    # Custom derivatives call these.
    "sigmoid_backward": _same("sigmoid_grad"),
    "tanh_backward": _same("tanh_grad"),
    "threshold_backward": lambda g, x, bound: (x <= bound).where(0, g),
}

# On bools, by the name of what they do there.
OF_BOOLS: dict[str, str] = {
    **{f"bitwise_{op}": f"logical_{op}" for op in ("not", "and", "or", "xor")},
    **{f"__{op}__": f"logical_{op}" for op in ("and", "or", "xor")},
    "add": "logical_or",
}
