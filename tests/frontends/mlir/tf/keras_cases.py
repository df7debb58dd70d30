"""Keras's layers, each alone on one input. Only `record.py` imports it."""

import keras
import numpy as np
from cases import specs
from keras import layers

CASES = {}


def keras_case(name, shape, make_layers):
    def make():
        x = keras.Input(batch_shape=shape)
        model = keras.Model(x, [layer(x) for layer in make_layers()])
        rng = np.random.default_rng(1)
        for weight in model.weights:
            if "float" in weight.dtype:
                weight.assign(rng.integers(1 if "variance" in weight.name else -8, 9, weight.shape) / 8)
        return lambda x: model(x, training=False)

    CASES[name] = make, specs([shape])


for name, size in {"static": 2, "batch": None}.items():
    keras_case(
        f"keras_conv_{name}",
        (size, 4, 4, 4),
        lambda: [
            layers.Conv2D(2, 3, 2, "same", activation="gelu"),
            layers.Conv2D(2, 2, groups=2),
            layers.SeparableConv2D(2, 2, dilation_rate=2),
            layers.DepthwiseConv2D(3),
            layers.Conv2DTranspose(1, 3, 2),
        ],
    )
    keras_case(
        f"keras_norms_{name}",
        (size, 2, 2, 4),
        lambda: [
            layers.BatchNormalization(),
            layers.LayerNormalization(),
            layers.GroupNormalization(2),
            layers.UnitNormalization(),
            layers.RMSNormalization(),
            layers.Rescaling(2, 1),
            layers.Dropout(0.5),
        ],
    )
    keras_case(
        f"keras_images_{name}",
        (size, 3, 4, 1),
        lambda: [
            layers.UpSampling2D(),
            layers.UpSampling2D(interpolation="bilinear"),
            layers.ZeroPadding2D(),
            layers.Cropping2D(1),
            layers.Resizing(2, 5),
            layers.CenterCrop(2, 2),
            layers.GlobalAveragePooling2D(),
            layers.GlobalMaxPooling2D(),
            layers.Flatten(),
            layers.Permute((2, 1, 3)),
            layers.Reshape((-1, 2)),
            layers.PReLU(),
        ],
    )
    keras_case(
        f"keras_sequences_{name}",
        (size, 4, 2),
        lambda: [
            layers.Conv1D(2, 2, padding="causal", dilation_rate=2),
            layers.Conv1DTranspose(1, 2, 2),
            layers.MaxPooling1D(),
            layers.AveragePooling1D(3, 1, "same"),
            layers.UpSampling1D(),
            layers.Dense(2),
            layers.EinsumDense("abc,cd->abd", (4, 3), bias_axes="d"),
            layers.TimeDistributed(layers.Dense(1)),
        ],
    )
    keras_case(
        f"keras_attention_{name}",
        (size, 3, 4),
        lambda: [
            lambda x: layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True),
            lambda x: layers.GroupQueryAttention(2, 2, 1)(x, x),
            lambda x: layers.Attention()([x, x]),
            lambda x: layers.AdditiveAttention()([x, x]),
        ],
    )
    keras_case(f"keras_conv_lstm_{name}", (size, 2, 3, 3, 1), lambda: [layers.ConvLSTM2D(1, 2)])
for name, shape in {"static": (2, 3, 2), "batch": (None, 3, 2), "dynamic": (None, None, 2)}.items():
    keras_case(
        f"keras_lstm_{name}",
        shape,
        lambda: [layers.LSTM(2), layers.Bidirectional(layers.LSTM(2, return_sequences=True))],
    )
    keras_case(
        f"keras_gru_{name}",
        shape,
        lambda: [layers.GRU(2, return_sequences=True), layers.SimpleRNN(2, go_backwards=True)],
    )
    keras_case(
        f"keras_masked_{name}",
        shape,
        lambda: [
            lambda x: layers.GRU(2, return_sequences=True)(
                layers.Embedding(3, 2, mask_zero=True)(keras.ops.cast(keras.ops.abs(x[..., 0]), "int32"))
            )
        ],
    )
NAMED = (
    "celu elu exponential glu hard_shrink hard_sigmoid hard_silu hard_tanh log_sigmoid mish silu soft_shrink squareplus"
)
keras_case("keras_activations", (2, 4), lambda: [*map(layers.Activation, NAMED.split()), layers.ReLU(1.5, 0.1, 0.25)])
