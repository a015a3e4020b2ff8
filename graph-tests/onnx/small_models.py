"""Writes the small ONNX models of graph-tests/golden/onnx, with onnxruntime's answers.

They cover what the onnx package's node tests do not: patterns, stages, and onnxruntime's operators.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
from case import Tensors, record_onnxruntime
from numpy.typing import NDArray

FOLDER = Path(__file__).parent.parent / "golden/onnx"
HEAD = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "own": 1]>\n'
random = np.random.default_rng(0)


def floats(*shape: int, scale: float = 1.0) -> NDArray[np.float32]:
    return np.asarray(scale * random.standard_normal(shape), np.float32)


def octets(*shape: int) -> NDArray[np.uint8]:
    return random.integers(0, 256, shape, np.uint8)


def words(*values: Any) -> NDArray[np.int32]:
    return np.array(values, np.int32)


def parsed(text: str, **weights: NDArray[Any]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(HEAD + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def case(name: str, model: onnx.ModelProto, *runs: Tensors, **limits: float) -> None:
    path = FOLDER / f"{name}.onnx"
    onnx.save(model, path)
    record_onnxruntime(
        path, runs, **{"absolute": 2e-5, "relative": 1e-4, "read_backs": 0, **limits}
    )


def patterns() -> None:
    """A decoder's layer and an encoder's, as exporters spell them out."""
    text = """g (float[B, T, 32] x, float[B, 1, 1, T] mask) => (float[B, T, 32] y)
    <float eps = {1e-5}, float two = {2}, float one = {1}, float half = {0.5},
     float root = {1.4142135}, float scale = {0.25}, int64[1] last = {-1}, int64[1] zero = {0},
     int64[1] eight = {8}, int64[1] end = {999}, int64[2] heads = {2, 16}, int64 i0 = {0},
     int64 i1 = {1}> {
        squares = Pow(x, two)  power = ReduceMean(squares, last)  spread = Add(power, eps)
        size = Sqrt(spread)  inverse = Div(one, size)  normal = Mul(x, inverse)
        whole = Shape(x)  outer = Shape<end = 2>(x)  parted = Concat<axis = 0>(outer, heads)
        q0 = MatMul(normal, w)  q1 = Reshape(q0, parted)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
        count = Gather(whole, i1)  places = Range(i0, count, i1)  real = Cast<to = 1>(places)
        column = Unsqueeze(real, last)  turns = Mul(column, frequencies)
        both = Concat<axis = -1>(turns, turns)  cos = Cos(both)  sin = Sin(both)
        low = Slice(q, zero, eight, last)  high = Slice(q, eight, end, last)  minus = Neg(high)
        turned = Concat<axis = -1>(minus, low)  a = Mul(q, cos)  b = Mul(turned, sin)  r = Add(a, b)
        k = Transpose<perm = [0, 1, 3, 2]>(r)  dots = MatMul(r, k)  scaled = Mul(dots, scale)
        scores = Add(scaled, mask)  weights = Softmax(scores)  mixed = MatMul(weights, q)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed)  h = Reshape(back, whole)
        mean = ReduceMean(h, last)  centered = Sub(h, mean)  c2 = Pow(centered, two)
        variance = ReduceMean(c2, last)  v1 = Add(variance, eps)  deviation = Sqrt(v1)
        n = Div(centered, deviation)  u = MatMul(n, w)
        e0 = Div(u, root)  e1 = Erf(e0)  e2 = Add(e1, one)  e3 = Mul(u, e2)  y = Mul(e3, half)
    }"""
    model = parsed(text, w=floats(32, 32, scale=0.2), frequencies=floats(8))
    masks = [np.zeros((batch, 1, 1, tokens), np.float32) for batch, tokens in [(1, 5), (2, 3)]]
    masks[0][..., -1] = masks[1][1] = np.finfo(np.float32).min
    runs = [{"x": floats(len(it), it.shape[-1], 32), "mask": it} for it in masks]
    case("patterns", model, *runs)


def stages() -> None:
    # Three sizes depend on the data, and one read-back serves them all.
    text = """g (float[N, 4] x, float bound) => (float[?, 4] y, int64[?] steps, float[?] kinds)
    <int64[1] one = {1}, int64[1] zero = {0}, int64 i0 = {0}, int64 i1 = {1}> {
        kept = Tanh(x)  sums = ReduceSum<keepdims = 0>(x, one)  passes = Greater(sums, bound)
        found = NonZero(passes)  rows = Squeeze(found, zero)  y = Gather(kept, rows)
        flags = Cast<to = 7>(passes)  count = ReduceSum<keepdims = 0>(flags)
        steps = Range(i0, count, i1)  whole = Round(sums)  kinds = Unique(whole)
    }"""
    runs = [
        {"x": floats(n, 4), "bound": np.array(b, np.float32)} for n, b in [(9, 0), (9, 1), (70, 99)]
    ]
    case("sizes_from_data", parsed(text), *runs, runs[0], read_backs=1)

    text = """g (float[3] x, int64 most) => (float[3] y, float[?, 3] trail, float[3] picked)
    <float limit = {50}, float two = {2}, bool yes = {1}> {
        outside = Abs(x)
        y, trail = Loop(most, yes, x) <body = b (int64 i, bool goes, float[3] old)
            => (bool again, float[3] new, float[3] seen) {
            doubled = Mul(old, two)  new = Add(doubled, outside)  seen = Neg(new)
            top = ReduceMax<keepdims = 0>(new)  again = Less(top, limit)
        }>
        total = ReduceSum<keepdims = 0>(y)  large = Greater(total, limit)
        picked = If(large) <then_branch = t () => (float[3] a) { a = Mul(y, outside) },
                            else_branch = e () => (float[3] b) { b = Sub(y, outside) }>
    }"""
    runs = [{"x": np.array([1, -2, 3], np.float32), "most": np.array(n)} for n in (9, 2, 1, 9)]
    case("loop_and_branch", parsed(text), *runs, read_backs=5)

    text = """g (float[T, 3] x) => (float[3, T] y, float[T, 3] z)
    <int64 zero = {0}, float[3] start = {0, 0, 0}> {
        rows = SplitToSequence<keepdims = 0>(x)  first = SequenceAt(rows, zero)
        rest = SequenceErase(rows, zero)  scaled = own.Affine<gain = 3.0>(first)
        all = SequenceInsert(rest, scaled)  y = ConcatFromSequence<axis = 1, new_axis = 1>(all)
        last, z = Scan<num_scan_inputs = 1, scan_input_directions = [1],
            body = b (float[3] sum, float[3] row) => (float[3] next, float[3] out) {
            next = Add(sum, row)  out = own.Affine(next)
        }>(start, x)
    }
    <domain: "own", opset_import: ["": 21]>
    Affine <gain: float = 0.5> (a) => (b) { g = Constant<value_float: float = @gain>()  b = Mul(a, g) }
    """
    case("functions_and_sequences", parsed(text), {"x": floats(4, 3)}, {"x": floats(2, 3)})


def types() -> None:
    text = """g (int64[2] big, bool flag, float16[2, 8] h, int8[3] small)
        => (int64[2] product, bool opposite, float16[2, 4] y, int8[3] wrapped, int64 rows) {
        product = Mul(big, big)  opposite = Not(flag)  y = MatMul(h, w)  wrapped = Add(small, small)
        rows = Size(h)
    }"""
    common = {"flag": np.array(True), "h": floats(2, 8).astype(np.float16)}
    common["small"] = np.array([100, -100, 5], np.int8)
    runs = [{"big": np.array(big), **common} for big in ([3, -100_000], [3_000_000_000, 7])]
    model = parsed(text, w=floats(8, 4).astype(np.float16))
    # Converters to F16 leave their nodes out of order.
    model.graph.node.reverse()
    case("types", model, *runs, relative=2e-3, absolute=2e-3)

    model = parsed("g (float[2, 20] x) => (float[2, 20] y) { y = MatMul(x, w) }", w=floats(20, 20))
    (FOLDER / "external.data").unlink(missing_ok=True)
    onnx.external_data_helper.convert_model_to_external_data(model, location="external.data")
    case("external", model, {"x": floats(2, 20)})


def quantized() -> None:
    # These sums pass 2^24, where floats would round.
    text = """g (uint8[2, 600] a, uint8[1, 40, 4, 4] image) => (int32[2, 3] y, int32[1, 2, 2, 2] z)
    <uint8 zero = {3}> { y = MatMulInteger(a, b, zero, zeros)  z = ConvInteger(image, f, zero) }"""
    model = parsed(text, b=octets(600, 3) | 192, zeros=octets(3) // 32, f=octets(2, 40, 3, 3) | 192)
    case("integer_products", model, {"a": octets(2, 600) | 192, "image": octets(1, 40, 4, 4) | 192})

    text = """g (float[3, 64] x) => (float[3, 4] y, float[3, 4] z) <float s = {0.03}, int8 zero = {-3}> {
        q = QuantizeLinear(x, s, zero)  d = DequantizeLinear(q, s, zero)
        w = DequantizeLinear<axis = 1>(b, scales)  y = MatMul(d, w)
        z = com.microsoft.DynamicQuantizeMatMul(x, b, scales, "", bias)
    }"""
    model = parsed(text, b=octets(64, 4), scales=floats(4, scale=0.001), bias=floats(4))
    case("qdq", model, {"x": floats(3, 64)})

    text = """g (float[3, 64] x, int64[2] ids) => (float[3, 4] y, float[3, 4] z, float[3, 4] f, float[2, 64] e) {
        y = com.microsoft.MatMulNBits<K = 64, N = 4, bits = 4, block_size = 32>(x, b, scales)
        z = com.microsoft.MatMulNBits<K = 64, N = 4, bits = 4, block_size = 32>(x, b, scales, zeros)
        f = com.microsoft.MatMulNBits<K = 64, N = 4, bits = 4, block_size = 16>(x, c, finer, "", "", bias)
        e = com.microsoft.GatherBlockQuantized<block_size = 32>(table, ids, scales, zeros)
    }"""
    weights = {"b": octets(4, 2, 16), "c": octets(4, 4, 8), "zeros": octets(4, 1)}
    scales = {"scales": floats(4, 2, scale=0.02), "finer": floats(4, 4, scale=0.02)}
    model = parsed(text, **weights, **scales, table=octets(4, 32), bias=floats(4))
    # Whole numbers that reach 127 in each group lose nothing when they are rounded to 8 bits, which
    # leaves the rounding of the scales to F16.
    x = random.integers(-127, 128, (3, 64))
    x[:, ::16] = 127
    case(
        "few_bits",
        model,
        {"x": (x / 128).astype(np.float32), "ids": np.array([3, 0])},
        absolute=2e-3,
    )


def fused() -> None:
    text = """g (int32[2, 5] ids, int32[2, 5] mask) => (float[2, 5, 16] y, float[2, 5, 16] z) {
        x, lens = com.microsoft.EmbedLayerNormalization(ids, mask, table, table, table, gain, bias, mask)
        a = com.microsoft.Attention<num_heads = 2>(x, qkv, biases, lens)
        n = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(a, x, gain, bias, bias)
        u = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(n, w)
        g0 = com.microsoft.BiasGelu(u, bias)  g1 = com.microsoft.FastGelu(g0, bias)
        g2 = com.microsoft.QuickGelu(g1)  y = com.microsoft.Gelu(g2)
        z = com.microsoft.MultiHeadAttention<num_heads = 4>(n, x, y, biases, mask)
    }"""
    weights = {"table": floats(8, 16), "qkv": floats(16, 48, scale=0.3), "w": floats(16, 16)}
    model = parsed(text, **weights, gain=floats(16), bias=floats(16), biases=floats(48))
    run = {"ids": words([1, 7, 3, 0, 2], [4, 4, 6, 0, 0]), "mask": words([1] * 5, [1, 1, 1, 0, 0])}
    case("encoder_ops", model, run)

    text = """g (float[1, T, 64] x, float[1, 2, P, 16] past, int32[1] last, int32 total, int64[1, T] places)
        => (float[1, T, 64] y, float[1, 2, ?, 16] keys, float[1, 2, ?, 16] values, float[1, T, 64] sum)
    <int64[2] halves = {32, 32}> {
        n, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-6>(x, x, gain)
        q = com.microsoft.RotaryEmbedding<interleaved = 1>(n, places, cos, sin)
        k, v = Split<axis = 2>(x, halves)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2,
            do_rotary = 1, local_window_size = 3>(q, k, v, past, past, last, total, cos, sin)
    }"""
    angles = floats(8, 8)
    model = parsed(text, gain=floats(64), cos=np.cos(angles), sin=np.sin(angles))
    runs: list[Tensors] = [
        {
            "x": floats(1, new, 64),
            "past": floats(1, 2, old, 16),
            "last": words(old + new - 1),
            "total": np.array(old + new, np.int32),
            "places": np.arange(old, old + new)[None],
        }
        for old, new in [(0, 5), (5, 1)]
    ]
    case("decoder_ops", model, *runs)


def layers() -> None:
    text = """g (float[5, 2, 3] x, int32[2] lens, float[1, 2, 6, 6] image)
        => (float[5, 2, 2, 4] y, float[2, 2, 4] h, float[5, 3, 3] e, float[1, 3, 6, 6] c) {
        y, h = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b, lens)
        e = Einsum<equation = "tbi,tbj->tij">(x, x)
        c = com.microsoft.FusedConv<activation = "Relu", pads = [1, 1, 1, 1]>(image, f)
    }"""
    weights = {"w": floats(2, 16, 3), "r": floats(2, 16, 4), "b": floats(2, 32)}
    run = {"x": floats(5, 2, 3), "lens": words(5, 3), "image": floats(1, 2, 6, 6)}
    case("layers", parsed(text, **weights, f=floats(3, 2, 3, 3)), run)


def deformable() -> None:
    """The end of a deformable attention, and the same sum along another axis of equal length."""
    text = """g (float[2, 3, 4, 5] fine, float[2, 3, 2, 3] coarse, float[2, 2, 6, 3, 2] grids,
        float[2, 1, 6, 6] weights) => (float[2, 3, 6] y, float[2, 3, 6] across)
    <int64 i0 = {0}, int64 i1 = {1}, int64[1] last = {-1}, int64[1] inner = {-2},
     int64[4] flat = {2, 3, 6, 6}> {
        g0 = Gather(grids, i0)  s0 = GridSample(fine, g0)  u0 = Unsqueeze(s0, inner)
        g1 = Gather(grids, i1)  s1 = GridSample(coarse, g1)  u1 = Unsqueeze(s1, inner)
        stack = Concat<axis = -2>(u0, u1)  samples = Reshape(stack, flat)
        terms = Mul(samples, weights)  y = ReduceSum<keepdims = 0>(terms, last)
        across = ReduceSum<keepdims = 0>(terms, inner)
    }"""
    shapes = {"fine": (2, 3, 4, 5), "coarse": (2, 3, 2, 3), "weights": (2, 1, 6, 6)}
    run = {name: floats(*shape) for name, shape in shapes.items()}
    case("deformable", parsed(text), {**run, "grids": floats(2, 2, 6, 3, 2, scale=0.6)})


def without_answers() -> None:
    """The tests say what each of these must do."""
    port = "g (float[N] x) => (float[N] y)"
    models = {
        "unsupported": "{ a = Det(x)  b = own.Magic(a)  c = Relu<slope = 2.0>(b)  y = Det(c) }",
        "cycle": "{ a = Add(x, y)  y = Neg(a) }",
        "recursive": '{ y = own.F(x) } <domain: "own"> F (a) => (b) { b = own.F(a) }',
        "mismatch": "<float[3] w = {1, 2, 3}> { y = Add(x, w) }",
        "lookup": "<float[3] w = {1, 2, 3}> { ids = Cast<to = 7>(x)  y = Gather(w, ids) }",
        "atan2": """<float pi = {3.1415927}, float zero = {0}> { imaginary = Sub(x, x)
            slope = Div(imaginary, x)  a = Atan(slope)  up = Add(a, pi)  down = Sub(a, pi)
            above = Greater(imaginary, zero)  turned = Where(above, up, down)  left = Less(x, zero)
            y = Where(left, turned, a) }""",
        "noise": "{ a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }",
        "endless": """<bool yes = {1}> { y = Loop("", yes, x) <body = b (int64 i, bool c, float[N] a)
            => (bool c, float[N] a) {}> }""",
    }
    for name, text in models.items():
        onnx.save(parsed(f"{port} {text}"), FOLDER / f"unanswered/{name}.onnx")


if __name__ == "__main__":
    (FOLDER / "unanswered").mkdir(parents=True, exist_ok=True)
    for write in (patterns, stages, types, quantized, fused, layers, deformable, without_answers):
        write()
