"""Hidden Markov models."""

from pc_core.hmm.model import HMM

__all__ = ["HMM"]
