"""What the tests share: our binary, the llama.cpp oracles, real models and the measure of agreement."""

from support import llama_cpp
from support.binary import BINARY, logits, packwise, refusal
from support.measures import mean_kl
from support.paths import ROOT, TOOLS

__all__ = ["BINARY", "ROOT", "TOOLS", "llama_cpp", "logits", "mean_kl", "packwise", "refusal"]
