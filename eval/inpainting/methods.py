"""The methods to compare, with the settings that tuning on training images chose."""

import functools
import hashlib

import torch
from torch import Tensor

from eval.inpainting import baselines
from eval.inpainting.baselines import Task
from eval.inpainting.gaussian import FullGaussian
from eval.inpainting.runner import Method
from tiramisu import sampler
from tiramisu.guide import Guide, Posteriors
from tiramisu.known import Known
from tiramisu.settings import Steering

OURS, UNGUIDED, COPAINT = "tiramisu", "tiramisu, strength 0", "CoPaint"
_TOPS, _ETAS = [5, 20, 160], [0.5, 0.85, 1.0]
_COPAINT = {"top": 20, "rate": 3.0, "eta": 0.0}

BASELINES = [
    Method("DDNM", baselines.ddnm, {"top": 20, "eta": 0.85}, {"top": _TOPS, "eta": _ETAS}),
    Method("DDRM", baselines.ddrm, {"top": 160, "eta": 0.85}, {"top": _TOPS, "eta": _ETAS}),
    Method(
        "RePaint", baselines.repaint, {"top": 20, "repeats": 3}, {"top": [5, 20], "repeats": [3, 5]}
    ),
    Method(
        "DPS", baselines.dps, {"top": 20, "zeta": 2.0}, {"zeta": [0.5, 1.0, 2.0, 4.0], "top": _TOPS}
    ),
    Method("Resampling", baselines.resampling, {"top": 20, "particles": 4}, {"top": [5, 20]}),
    Method(
        COPAINT,
        baselines.copaint,
        _COPAINT,
        {
            "eta": [0.0, 1.0],
            "rate": [0.1, 0.3, 1.0, 3.0],
            "top": [5, 20],
            "spacing": [(), (0.05, 3)],
        },
    ),
]


def _steered(guide: Guide, task: Task, strength: float, method: str = "correction") -> Tensor:
    steering = Steering(len(task.path) - 1, strength, method, task.path[0].sigma)
    return sampler.fill(task.diffusion, guide, Known(task.known, task.hole), task.noise, steering)


def _copaint_with_circuit(guide: Guide, task: Task, share: float, **settings: float) -> Tensor:
    circuit = Posteriors(guide, Known(task.known, task.hole))

    def mix(number: int, z: Tensor, clean: Tensor) -> Tensor:
        if number >= sampler.MIXED_STEPS * (len(task.path) - 1):
            return clean
        return clean + share * circuit.disagreement(z, task.path[number].sigma, clean)

    return baselines.copaint(task, mix=mix, **settings)


def with_circuits(guide: Guide, gaussian: FullGaussian) -> list[Method]:
    """Return tiramisu, and what shows where its gain comes from."""
    weights = torch.cat([parameter.detach().flatten() for parameter in guide.circuit.parameters()])
    name = hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()
    gaussian_guide = functools.lru_cache(1)(functools.partial(gaussian.guide, guide))
    steered, tops = functools.partial(_steered, guide), {"top": [2.0, 3.0, 4.5]}
    usual = {"top": sampler.GUIDED_TOP, "strength": Steering.strength}
    methods = [
        Method(
            "CoPaint + geometric mean",
            functools.partial(_copaint_with_circuit, guide),
            _COPAINT | {"share": sampler.CIRCUIT_SHARE},
            {},
        ),
        Method(
            UNGUIDED, steered, {"top": sampler.UNGUIDED_TOP, "strength": 0.0}, {"top": [5.0, 20.0]}
        ),
        Method("tiramisu, geometric mean", steered, usual | {"method": "geometric"}, tops),
        Method(
            "tiramisu, one Gaussian",
            lambda task, ridge, strength: _steered(gaussian_guide(ridge), task, strength),
            usual | {"ridge": 0.03},
            {"ridge": [0.003, 0.03]},
        ),
        Method(OURS, steered, usual, tops),
        Method(
            "the circuit's guess",
            lambda task: Posteriors(guide, Known(task.known, task.hole)).guess(),
            {"top": sampler.GUIDED_TOP},
            {},
        ),
    ]
    return [method._replace(guide=name) for method in methods]
