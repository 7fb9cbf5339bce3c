"""SPFlow's LearnSPN, with its default options, and its likelihoods.

SPFlow forks workers when it is imported, and they must find `_smoothed`; so it is imported late.
"""

import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np

from pc_core import Node, Sum
from pc_core.circuits.nodes import in_order

AVAILABLE = find_spec("spn") is not None


def _smoothed(rows: np.ndarray, _: Any, scope: list[int]) -> Any:
    """Its own leaves are not smoothed, which makes some test rows impossible."""
    from spn.structure.leaves.parametric.Parametric import Bernoulli

    return Bernoulli(p=(rows.sum() + 0.1) / (len(rows) + 0.2), scope=scope[0])


def learn(rows: np.ndarray) -> Any:
    from spn.algorithms.LearningWrappers import learn_parametric
    from spn.structure import Base
    from spn.structure.leaves.parametric.Parametric import Bernoulli

    context = Base.Context(parametric_types=[Bernoulli] * rows.shape[1]).add_domains(rows)
    with warnings.catch_warnings(action="ignore"):
        return learn_parametric(rows, context, leaves=_smoothed)


def log_prob(root: Any, rows: np.ndarray) -> np.ndarray:
    from spn.algorithms.Inference import log_likelihood

    return np.asarray(log_likelihood(root, rows))


def converted(root: Node) -> Any:
    """Return a circuit of scalar nodes over binary variables as SPFlow's."""
    from spn.structure import Base
    from spn.structure.leaves.parametric.Parametric import Bernoulli

    twins: dict[Node, Any] = {}
    for node in in_order(root):
        children = [twins[child] for child in node.children]
        if isinstance(node, Sum):
            weights = node.arrays["weights"][0].astype(float)
            twins[node] = Base.Sum(list(weights / weights.sum()), children)
        elif children:
            twins[node] = Base.Product(children)
        else:
            twins[node] = Bernoulli(float(node.arrays["values"][0, 1]), node.variables[0])
    return Base.rebuild_scopes_bottom_up(Base.assign_ids(twins[root]))
