"""The options of a distillation run. The command line imports this, so it must not import torch."""

from dataclasses import asdict, dataclass

from pc_core.checks import validate_integer

_FIELDS_THAT_ALLOW_ZERO = "transitions", "emissions", "seed"


@dataclass(frozen=True)
class DistillationConfig:
    """The options of `gelato.distill`; docs/distilling.md says how to choose them.

    The names and the order of the fields are part of the hash that identifies a run to resume.

    Attributes:
        tokens: the number of tokens to sample.
        length: the maximum number of tokens in a sample.
        batch_size: the number of samples in a shard. None selects it for the device.
        states: the number of hidden states of the HMM.
        epochs: the maximum number of EM epochs.
        transitions, emissions: the number of entries of each matrix that pruning keeps.
        seed: for sampling, clustering and the order of the shards.

    Raises:
        InvalidArgument: if a value is not an integer, or is below its minimum.
    """

    tokens: int = 5_200_000
    length: int = 64
    batch_size: int | None = None
    states: int = 2048
    epochs: int = 4
    transitions: int = 200_000
    emissions: int = 600_000
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name != "batch_size" or value is not None:
                validate_integer(name, value, minimum=0 if name in _FIELDS_THAT_ALLOW_ZERO else 1)
