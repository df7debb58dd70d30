"""Lines up two models that know nothing of each other: their inputs, outputs and inner tensors."""
