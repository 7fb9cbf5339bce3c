"""Circuit structures, each in one call."""

from pc_core.structures.cutsets import cutset_network
from pc_core.structures.determinantal import dpp_mixture
from pc_core.structures.ensembles import bagging, ensemble
from pc_core.structures.pruning import grow, prune
from pc_core.structures.regions import mixture, poon_domingos, quad_tree, rat_spn
from pc_core.structures.slices import learn_spn
from pc_core.structures.trees import chow_liu, hclt

__all__ = [
    "bagging",
    "chow_liu",
    "cutset_network",
    "dpp_mixture",
    "ensemble",
    "grow",
    "hclt",
    "learn_spn",
    "mixture",
    "poon_domingos",
    "prune",
    "quad_tree",
    "rat_spn",
]
