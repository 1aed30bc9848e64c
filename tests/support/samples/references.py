"""Row-wise functions in double precision, shared by the CUDA samples and the oracles."""

import numpy as np

EPSILON = 1e-5


def softmax(x):
    powers = np.exp(x.astype(np.float64))
    return powers / powers.sum(axis=-1, keepdims=True)


def rms_norm(x):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + EPSILON)


def layer_norm(x):
    return rms_norm(x - x.mean(axis=-1, keepdims=True, dtype=np.float64))


def scan(x):
    return x.cumsum(axis=-1, dtype=x.dtype)


def row_sums(x):
    return x.sum(axis=-1, dtype=x.dtype)


def byte_histogram(x):
    return np.bincount(x.ravel(), minlength=256).astype(np.int32)
