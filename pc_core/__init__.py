"""Probabilistic circuits and hidden Markov models, on the CPU or a GPU."""

from typing import TYPE_CHECKING

from pc_core.lazy import defer_imports

if TYPE_CHECKING:
    from pc_core.algebra.events import at_least, cnf_probability, count_probabilities, more_than
    from pc_core.algebra.marginal_map import marginal_map
    from pc_core.algebra.measures import (
        cauchy_schwarz,
        cross_entropy,
        entropy,
        expectation,
        itakura_saito,
        kl,
        moment,
        mutual_information,
        renyi_divergence,
        renyi_entropy,
        squared_loss,
    )
    from pc_core.algebra.operations import add, divide, exp, log, marginal, multiply, power
    from pc_core.circuits.circuit import Circuit
    from pc_core.circuits.evidence import Evidence
    from pc_core.circuits.nodes import (
        Bernoulli,
        Categorical,
        Determinantal,
        Gaussian,
        GridGaussian,
        Indicator,
        LowRankGaussian,
        MultivariateGaussian,
        Node,
        Outer,
        Polynomial,
        Product,
        SplineGaussian,
        Sum,
        Table,
    )
    from pc_core.flows import Affine, Spline, flow_circuit, transform
    from pc_core.generating import DPP, GeneratingCircuit
    from pc_core.hmm import HMM
    from pc_core.loading import load
    from pc_core.matrices import SparseRankOne
    from pc_core.squared import Squared
    from pc_core.structures import (
        bagging,
        chow_liu,
        cutset_network,
        dpp_mixture,
        ensemble,
        grow,
        hclt,
        learn_spn,
        mixture,
        poon_domingos,
        prune,
        quad_tree,
        rat_spn,
    )
else:
    __getattr__, __dir__ = defer_imports(__name__)

__all__ = [
    "DPP",
    "HMM",
    "Affine",
    "Bernoulli",
    "Categorical",
    "Circuit",
    "Determinantal",
    "Evidence",
    "Gaussian",
    "GeneratingCircuit",
    "GridGaussian",
    "Indicator",
    "LowRankGaussian",
    "MultivariateGaussian",
    "Node",
    "Outer",
    "Polynomial",
    "Product",
    "SparseRankOne",
    "Spline",
    "SplineGaussian",
    "Squared",
    "Sum",
    "Table",
    "add",
    "at_least",
    "bagging",
    "cauchy_schwarz",
    "chow_liu",
    "cnf_probability",
    "count_probabilities",
    "cross_entropy",
    "cutset_network",
    "divide",
    "dpp_mixture",
    "ensemble",
    "entropy",
    "exp",
    "expectation",
    "flow_circuit",
    "grow",
    "hclt",
    "itakura_saito",
    "kl",
    "learn_spn",
    "load",
    "log",
    "marginal",
    "marginal_map",
    "mixture",
    "moment",
    "more_than",
    "multiply",
    "mutual_information",
    "poon_domingos",
    "power",
    "prune",
    "quad_tree",
    "rat_spn",
    "renyi_divergence",
    "renyi_entropy",
    "squared_loss",
    "transform",
]
