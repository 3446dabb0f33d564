"""How far apart two sets of logits are."""

import numpy as np


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64)
    shifted = shifted - shifted.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def mean_kl(reference, other):
    """The KL divergence of `other` from `reference`, both [tokens, vocabulary] logits, averaged over tokens."""
    p, q = log_softmax(reference), log_softmax(other)
    assert p.shape == q.shape
    return float((np.exp(p) * (p - q)).sum(-1).mean())
