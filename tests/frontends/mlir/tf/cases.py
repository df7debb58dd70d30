"""Tiny TensorFlow functions, which between them use every operator that bridge reads. Only `record.py` imports it."""

import itertools

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tensorflow import raw_ops as raw

CASES = {}
IMAGE, BATCH, ANY_IMAGE = (1, 5, 4, 2), (None, 5, 4, 2), (None, None, None, 2)


def specs(inputs):
    typed = [each if each and isinstance(each[0], str) else ("float32", *each) for each in inputs]
    return [tf.TensorSpec(shape, dtype, f"x{index}") for index, (dtype, *shape) in enumerate(typed)]


def case(name, inputs, function):
    """An input is a shape, with its type in front unless that is float32."""
    CASES[name] = (lambda: function), specs(inputs)


def w(*shape):
    return tf.constant(np.random.default_rng(shape).integers(-8, 9, shape) / 8, tf.float32)


def each(names, *operands):
    return [getattr(raw, name)(**dict(zip("xy", operands, strict=False))) for name in names.split()]


def odd(x):
    return x * 2 + 1


UNARY = "Abs Asinh Atan Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Neg Rint Round Sigmoid Sign Sin Sinh Square Tanh"
COMPARISONS = "Equal NotEqual Greater GreaterEqual Less LessEqual"
ARITHMETIC = "Add AddV2 Sub Mul Maximum Minimum SquaredDifference"
ACTIVATIONS = tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.nn.selu, tf.nn.softplus, tf.nn.softsign, tf.nn.leaky_relu
REDUCTIONS = tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min

for dtype in ("float32", "float16"):
    names = UNARY.replace("Rint", "") if dtype == "float16" else UNARY
    case(f"unary_{dtype}", [(dtype, 8)], lambda x, names=names: each(names, x))
    case(f"activations_{dtype}", [(dtype, 2, 4)], lambda x: [f(x * 4) for f in (*ACTIVATIONS, tf.nn.softmax)])
case("float64", [("float64", 8)], lambda x: each("Abs Ceil Cos Exp Expm1 Floor Rint Sigmoid Sign Square Tanh", x))
case("positive", [(8,)], lambda x: each("Acosh Inv Log Log1p Reciprocal Rsqrt Sqrt", tf.abs(x) + 1.5))
case("within_one", [(8,)], lambda x: each("Acos Asin Atanh Tan Log1p", x * 0.4))
case("tiny", [(8,)], lambda x: each("Expm1 Log1p", x * 1e-7))
case("halves", [(16,)], lambda x: [tf.round(tf.floor(x * 4) / 2), tf.cast(x * 3, tf.int32), tf.cast(x, tf.bool)])
case("not_finite", [(16,)], lambda x: each("IsNan IsInf IsFinite", tf.math.log(tf.round(x))))
case("binary", [(2, 3), (3,)], lambda x, y: each(f"{ARITHMETIC} {COMPARISONS}", x, y))
case(
    "division",
    [(16,), (16,)],
    lambda x, y: each("Div RealDiv FloorDiv FloorMod Mod TruncateMod", x * 4, odd(y * 16) / 8),
)
case("zero_divisors", [(16,), (16,)], lambda x, y: each("DivNoNan MulNoNan", x, tf.round(y)))
case("powers", [(8,), ("int32", 4)], lambda x, n: [x**2, x**3, tf.abs(x) ** 0.3, 2**x, n**5])
for dtype in ("int8", "uint8", "int16", "int32", "int64"):
    pair = [(dtype, 12), (dtype, 12)]
    case(f"binary_{dtype}", pair, lambda x, y: each(f"AddV2 Sub Mul Maximum Minimum {COMPARISONS}", x, y))
    case(f"bits_{dtype}", pair, lambda x, y: [*each("BitwiseAnd BitwiseOr BitwiseXor", x, y), raw.Invert(x=x)])
    case(f"division_{dtype}", pair, lambda x, y: each("FloorDiv FloorMod TruncateDiv", x, odd(y // 8)))
    case(f"search_{dtype}", [(dtype, 2, 5)], lambda x: [tf.reduce_max(x, 1), tf.argmin(x, 1), *tf.math.top_k(x, 2)])
    case(f"sums_{dtype}", [(dtype, 2, 5)], lambda x: [tf.reduce_sum(x, 1), tf.reduce_prod(x, 1), tf.cumsum(x, 1)])
case(
    "wrapping",
    [("int32", 6), ("int64", 6)],
    lambda x, y: [
        tf.reduce_sum(x + 2**30),
        tf.reduce_sum(y + 2**58),
        tf.reduce_prod(odd(x * 99)),
        tf.reduce_prod(odd(y * 99)),
    ],
)
for dtype in ("int16", "int32", "int64"):
    case(f"signs_{dtype}", [(dtype, 2, 3)], lambda x: [*each("Abs Neg Sign", x), tf.nn.relu(x), tf.nn.relu6(x)])
case("integers", [("int32", 1, 2, 2, 4)], lambda x: [*each("Square Round", x), tf.nn.depth_to_space(x, 2)])
case("integer_mean", [("int32", None, 5)], lambda x: [tf.reduce_mean(x, 1), tf.reduce_mean(x), raw.Mod(x=x, y=-7)])
case(
    "logic",
    [("bool", 2, 3), ("bool", 3)],
    lambda x, y: [x & y, x | y, ~x, tf.equal(x, y), tf.reduce_all(x, 0), tf.reduce_any(x, 1)],
)
case("select", [("bool", 3), (3, 3), (3, 3)], lambda c, x, y: [tf.where(c, x, 1.0), raw.Select(condition=c, x=x, y=y)])
case(
    "clip",
    [(8,), (8,)],
    lambda x, y: [raw.ClipByValue(t=x, clip_value_min=a, clip_value_max=b) for a, b in ((-1.0, 0.5), (y, y + 1))],
)
case(
    "identities",
    [(2, 3)],
    lambda x: [
        tf.add_n([tf.stop_gradient(x), raw.Snapshot(input=x), raw.PreventGradient(input=x)]),
        *tf.identity_n([x, -x]),
        tf.ensure_shape(tf.debugging.check_numerics(x, "x"), (2, 3)),
    ],
)
case("softmax", [(2, 3, 4)], lambda x: [tf.nn.softmax(x, 1), tf.nn.log_softmax(x), tf.nn.l2_normalize(x, -1)])
for name, axes in {"all": None, "none": [], "two": [-1, 0], "one": 1}.items():
    case(
        f"reduce_{name}",
        [(None, 3, 2)],
        lambda x, axes=axes: [f(x, axes, keep) for f in (*REDUCTIONS, tf.reduce_prod) for keep in (False, True)],
    )
case("ties", [(2, 9)], lambda x: [tf.argmax(y := tf.round(x), 1), tf.argmin(y, 0, tf.int32), *tf.math.top_k(y, 4)])
case(
    "running_sums",
    [(2, 4)],
    lambda x: [tf.cumsum(x, -1, *flags) for flags in itertools.product((False, True), repeat=2)],
)

PADDINGS = "SAME", "VALID", [[0, 0], [1, 0], [0, 1], [0, 0]]
for name, shape in {"static": IMAGE, "batch": BATCH, "dynamic": ANY_IMAGE}.items():
    case(
        f"conv_{name}", [shape], lambda x: [tf.nn.conv2d(x, w(3, 2, 2, 3), s, p) for s in (1, [2, 1]) for p in PADDINGS]
    )
    case(f"dilated_{name}", [shape], lambda x: [tf.nn.conv2d(x, w(2, 2, 2, 1), 1, p, dilations=2) for p in PADDINGS])
    case(
        f"depthwise_{name}",
        [shape],
        lambda x: [tf.nn.depthwise_conv2d(x, w(3, 2, 2, 2), [1, 2, 2, 1], p) for p in PADDINGS],
    )
    case(
        f"max_pool_{name}", [shape], lambda x: [tf.nn.max_pool2d(x - 3, [3, 2], s, p) for s in (1, 2) for p in PADDINGS]
    )
    case(
        f"average_pool_{name}",
        [shape],
        lambda x: [tf.nn.avg_pool2d(x, [3, 2], s, p) for s in (1, 2) for p in PADDINGS[:2]],
    )
    case(
        f"deconv_{name}",
        [shape],
        lambda x: [
            tf.nn.conv2d_transpose(tf.nn.conv2d(x, w(k, 2, 2, 3), 2, p), w(k, 2, 2, 3), tf.shape(x), 2, p)
            for k in (2, 3)
            for p in PADDINGS
        ],
    )
    for op, (corners, half) in itertools.product(
        (raw.ResizeBilinear, raw.ResizeNearestNeighbor), [(0, 0), (1, 0), (0, 1)]
    ):
        mode = {"align_corners": bool(corners), "half_pixel_centers": bool(half)}
        case(
            f"{op.__name__}_{corners}{half}_{name}",
            [shape],
            lambda x, op=op, mode=mode: [
                op(images=x[..., :1], size=size, **mode) for size in ([7, 3], [1, 6], tf.shape(x)[1:3] * [2, 1])
            ],
        )
case(
    "small_kernels",
    [IMAGE],
    lambda x: [
        tf.nn.conv2d(x, w(1, 1, 2, 1), 3, "SAME"),
        tf.nn.max_pool2d(x, 1, 3, "SAME"),
        tf.nn.conv2d_transpose(x, w(1, 1, 1, 2), [1, 14, 12, 1], 3, "SAME"),
    ],
)
case("grouped", [(1, 3, 3, 4), (2, 2, 4, 2)], lambda x, f: [tf.nn.conv2d(x, k, 1, "SAME") for k in (w(2, 2, 2, 6), f)])
case("any_rank_conv", [IMAGE], lambda x: raw.Conv(input=x, filter=w(2, 2, 2, 3), strides=[1, 2, 1, 1], padding="SAME"))
case(
    "volumes",
    [(1, 3, 4, 3, 2)],
    lambda x: [
        tf.nn.conv3d(x, w(2, 2, 1, 2, 1), [1, 2, 1, 1, 1], "SAME"),
        tf.nn.max_pool3d(x, 2, 2, "SAME"),
        tf.nn.avg_pool3d(x, 2, 2, "SAME"),
        tf.nn.conv3d_transpose(x, w(2, 1, 2, 1, 2), [1, 6, 4, 3, 1], [1, 2, 1, 1, 1]),
    ],
)
case(
    "channels_first",
    [(1, 2, 4, 5)],
    lambda x: [
        tf.nn.bias_add(x, w(2), "NCHW"),
        tf.nn.conv2d(x, w(2, 3, 2, 3), [1, 1, 2, 1], "SAME", "NCHW"),
        tf.nn.max_pool2d(x, [2, 3], 2, "SAME", "NCHW"),
        tf.nn.avg_pool2d(x, [2, 3], 2, "SAME", "NCHW"),
        tf.nn.depthwise_conv2d(x, w(2, 2, 2, 2), [1, 1, 1, 1], "VALID", "NCHW"),
        tf.nn.conv2d_transpose(x, w(2, 3, 1, 2), [1, 1, 8, 5], [1, 1, 2, 1], "SAME", "NCHW"),
        tf.nn.depth_to_space(tf.nn.space_to_depth(x[..., :4], 2, data_format="NCHW")[:, 1:5], 2, data_format="NCHW"),
    ],
)
case(
    "pool_operands", [IMAGE], lambda x: raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME")
)
case("atrous", [BATCH], lambda x: tf.nn.atrous_conv2d(x, w(2, 2, 2, 1), 2, "SAME"))
case("blocks", [(None, 2, 4, 4)], lambda x: [tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2)])
case("local_response", [(1, 2, 2, 6)], lambda x: [tf.nn.lrn(x), tf.nn.lrn(x, 1, 2.0, 0.3, 0.75)])
case(
    "resize_bytes", [("uint8", 1, 2, 3, 1)], lambda x: [tf.image.resize(x, (3, 5), m) for m in ("bilinear", "nearest")]
)
for layout, training in itertools.product(("NHWC", "NCHW"), (False, True)):
    statistics = {"mean": w(3), "variance": w(3) ** 2} if not training else {}
    case(
        f"batch_norm_{layout}_{'batch' if training else 'stored'}",
        [(2, 3, 2, 3)],
        lambda x, f=layout, t=training, s=statistics: tf.compat.v1.nn.fused_batch_norm(
            x, w(3) + 2, w(3), data_format=f, is_training=t, **s
        )[0],
    )

case(
    "matmul",
    [(3, 3), (3, 3)],
    lambda x, y: [
        tf.matmul(x, k, *flags) for k in (y, w(3, 3)) for flags in itertools.product((False, True), repeat=2)
    ],
)
case(
    "batch_matmul",
    [(None, 1, 2, 3), (3, 2, 3)],
    lambda x, y: [tf.matmul(x, y, adjoint_a=True), tf.matmul(x, y, adjoint_b=True)],
)
case(
    "integer_matmul",
    [("int32", 2, 3), ("int8", 1, 2, 3)],
    lambda x, y: [tf.matmul(x * 9999, x, transpose_b=True), tf.matmul(y, y, adjoint_b=True, output_type=tf.int32)],
)
case(
    "einsum",
    [(None, 3, 2), (2, 3)],
    lambda x, y: [
        *(tf.einsum(e, x, y) for e in ("...ab,bC->...Ca", "aij,ji->a", "...j,j...->...")),
        tf.einsum("abc->ca", x),
        tf.einsum("ii->i", y[:, :2]),
    ],
)

case(
    "reshapes",
    [(None, 1, 6)],
    lambda x: [
        tf.reshape(x, [-1, 3]),
        tf.reshape(x, [tf.shape(x)[0], 2, -1]),
        tf.squeeze(x, 1),
        x[:, None],
        tf.expand_dims(x, -1),
        tf.transpose(x, [2, 0, 1]),
        tf.squeeze(x[:1, :, :2][0]),
    ],
)
case(
    "shapes",
    [(None, 3, None)],
    lambda x: [
        tf.shape(x, tf.int64),
        tf.size(x),
        raw.Rank(input=x),
        *tf.shape_n([x, x[0]]),
        tf.range(1, tf.shape(x)[2] * 2, 3),
        tf.broadcast_dynamic_shape(tf.shape(x[:, :1]), tf.shape(x[0])),
    ],
)
case(
    "filling",
    [(None, 3)],
    lambda x: [
        tf.fill(tf.shape(x), x[0, 0]),
        raw.ZerosLike(x=x),
        raw.OnesLike(x=x),
        tf.broadcast_to(x[0], tf.shape(x)),
        tf.tile(x, [2, 2]),
        tf.tile(x[:1], [tf.shape(x)[0], 1]),
    ],
)
case(
    "joining",
    [(None, 4)],
    lambda x: [
        tf.concat([x, -x, x[:, :0]], -1),
        raw.Concat(concat_dim=0, values=[x, w(1, 4)]),
        tf.stack([x, -x], -1),
        *tf.unstack(x, axis=1),
        *tf.split(x, 2, -1),
        *tf.split(x, [1, -1], 0),
    ],
)
for name, shape in {"static": (3, 4, 2), "dynamic": (None, None, 2)}.items():
    case(
        f"slices_{name}",
        [shape],
        lambda x: [
            x[1:],
            x[-1],
            x[..., 0],
            x[::-1, 1::2],
            x[None, :, -2:0:-1, None],
            x[:, -99:99],
            x[:, 99::-2],
            x[:, 2:1],
            x[:, -99::-1],
            x[0, ..., None, 1],
            tf.slice(x, [1, 0, 1], [-1, 2, 1]),
            tf.reverse(x, [0, -1]),
        ],
    )
    case(
        f"pads_{name}",
        [shape],
        lambda x: [
            tf.pad(x, [[0, 1], [2, 0], [0, 0]], mode, value)
            for mode, value in (("CONSTANT", 0), ("CONSTANT", -2), ("REFLECT", 0), ("SYMMETRIC", 0))
        ],
    )
case(
    "computed_bounds",
    [(6, 2), ("int32",)],
    lambda x, n: [
        x[n % 3 : n % 3 + 2],
        x[n % 5 - 5],
        x[n % 2 - 9 :: -1],
        x[n % 2 - 4 :: -1],
        tf.slice(x, [n % 4, 0], [2, -1]),
        tf.pad(x, [[n % 3, 0], [0, 1]]),
    ],
)
case(
    "gathers",
    [(3, 4, 3), ("int32", 3, 2)],
    lambda x, i: [
        tf.gather(x, i % 3),
        tf.gather(x, 1, axis=-1),
        tf.gather(x, i % 3, axis=2, batch_dims=1),
        tf.gather_nd(x, i % 3),
        raw.Gather(params=x, indices=[2, 0]),
    ],
)
case("one_hot", [("int32", None, 3)], lambda i: [tf.one_hot(i % 6 - 1, 4), tf.one_hot(i % 3, 3, 5, -1, axis=1)])
case(
    "bands", [(None, 3, 4)], lambda x: [tf.linalg.band_part(x, *band) for band in ((-1, 0), (0, -1), (1, 1), (-1, -1))]
)

case("angles", [(16,), (16,)], lambda x, y: [tf.atan2(tf.round(x), tf.round(y)), tf.math.xlogy(tf.round(x), y * y + 1)])
for dtype in ("int8", "uint16", "int32", "int64"):
    case(f"shifts_{dtype}", [(dtype, 16), (dtype, 16)], lambda x, y: each("LeftShift RightShift", x, y))
case("sign_bits", [(2, 9)], lambda x: [keras.ops.argmax(y := tf.round(x / 3), 1), keras.ops.argmin(y, 1)])
case("same_bits", [("int8", 4)], lambda x: tf.bitcast(x, tf.uint8))
case(
    "running_products",
    [(2, 5)],
    lambda x: [tf.math.cumprod(x, -1, *flags) for flags in itertools.product((False, True), repeat=2)],
)
case("rolls", [(None, 4)], lambda x: [tf.roll(x, [1, -6], [0, 1]), tf.roll(x, 4, 1), tf.roll(x, -7, 0)])
case("found", [(None, 4)], lambda x: [tf.where(x > 0), tf.boolean_mask(x, x > 0)])
case("sequences", [(2, 3, 2)], lambda x: tf.reverse_sequence(x, [2, 3], 1))
case(
    "scatters",
    [(3, 2), (2, 2)],
    lambda x, y: [
        tf.scatter_nd([[1], [1]], y, [3, 2]),
        *(getattr(tf, f"tensor_scatter_nd_{name}")(x, [[2], [0]], y) for name in ("update", "add", "max", "min")),
        keras.ops.slice_update(x, [1, 0], y),
    ],
)
case(
    "counts",
    [("int32", None, 5)],
    lambda x: [
        *(layers.CategoryEncoding(4, mode)(x % 4) for mode in ("multi_hot", "count")),
        raw.DenseBincount(input=x[0] % 4, size=3, weights=w(5)),
        layers.Discretization([-9.5, 0.0, 20.0])(x),
    ],
)
case(
    "patches",
    [BATCH],
    lambda x: [
        tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], padding) for padding in PADDINGS[:2]
    ],
)
case(
    "fake_quant",
    [(8, 2)],
    lambda x: [
        raw.FakeQuantWithMinMaxArgs(inputs=x, min=-1.1, max=1.7, num_bits=4),
        raw.FakeQuantWithMinMaxVars(inputs=x, min=0.3, max=1.7, narrow_range=True),
        raw.FakeQuantWithMinMaxVarsPerChannel(inputs=x, min=[-1.1, -2.3], max=[0.7, -0.2], num_bits=3),
    ],
)
for method in ("bilinear", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic", "area"):
    case(
        f"resize_{method}",
        [(None, 7, 4, 1)],
        lambda x, method=method: [tf.image.resize(x, (3, 9), method, antialias=smooth) for smooth in (False, True)],
    )
case(
    "older_filters",
    [(1, 7, 4, 1)],
    lambda x: [
        *(
            op(images=x, size=[3, 9], align_corners=c)
            for op in (raw.ResizeBicubic, raw.ResizeArea)
            for c in (False, True)
        ),
        *(
            raw.ScaleAndTranslate(images=x, size=[4, 6], scale=[0.5, 1.5], translation=[1.25, -1], kernel_type=kernel)
            for kernel in ("box", "lanczos1")
        ),
    ],
)

case(
    "branches",
    [(None, 3)],
    lambda x: [tf.cond(s * x[0, 0] > 0, lambda: x * w(3), lambda: tf.tanh(x[:, :2])) for s in (1, -1)],
)
case(
    "counted_loop",
    [(2, 3)],
    lambda x: tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.tanh(y @ w(3, 3)) + x), (0, x)),
)
case("open_loop", [(3,)], lambda x: tf.while_loop(lambda y: tf.reduce_sum(y * y) < 99, lambda y: [y * 1.5 + x], [x]))
case(
    "growing_loop",
    [(2,)],
    lambda x: tf.while_loop(
        lambda y: tf.size(y) < 7, lambda y: [tf.concat([y, x * y[-1]], 0)], [x], [tf.TensorShape([None])]
    ),
)
case(
    "nested_control",
    [(3,)],
    lambda x: tf.while_loop(
        lambda i, y: i < 3, lambda i, y: (i + 1, tf.cond(y[i] > 0, lambda: y - x, lambda: y * 2)), (0, x)
    ),
)
case("calls", [(3,)], lambda x: (f := tf.function(lambda y: tf.sin(y) * w(3), autograph=False))(f(x) + 1))
case("list_length", [(None, 2)], lambda x: tf.TensorArray(x.dtype, 0, True).unstack(x).size())
case("bias", [(2, 3)], lambda x: raw.BiasAddV1(value=x, bias=w(3)))
case(
    "mapped",
    [(None, 3)],
    lambda x: [tf.map_fn(lambda row: row * tf.reduce_sum(row), x), tf.scan(lambda a, b: a * 0.5 + b, x)],
)
