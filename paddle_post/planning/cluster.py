"""The machines that a job is planned for, and the speeds that they are assumed to have."""

from dataclasses import dataclass
from typing import NamedTuple


class Rates(NamedTuple):
    """A second, for each rank."""

    peak_flops: float
    utilisation: float  # of that peak, while a rank computes
    within_node: float
    between_nodes: float
    to_host: float
    memory: float  # read while replies are sampled


# The peaks are an H100's in bf16, and one core's.
_RATES = {"gpu": Rates(989e12, 0.4, 200e9, 25e9, 20e9, 2e12), "cpu": Rates(125e9, 0.4, 1e9, 1e9, 1e9, 10e9)}
_GPU_FP32_FLOPS = 67e12  # an H100's without its tensor cores


@dataclass(frozen=True)
class Cluster:
    ranks: int
    memory: float  # bytes a rank
    ranks_per_node: int = 8  # at most
    peak_flops: float | None = None
    utilisation: float | None = None

    @property
    def nodes(self) -> int:
        """The fewest that have equally many ranks."""
        return next(
            nodes for nodes in range(-(-self.ranks // self.ranks_per_node), self.ranks + 1) if self.ranks % nodes == 0
        )

    def rates(self, device: str, precision: str) -> Rates:
        usual = _RATES[device]
        peak = _GPU_FP32_FLOPS if (device, precision) == ("gpu", "fp32") else usual.peak_flops
        return usual._replace(peak_flops=self.peak_flops or peak, utilisation=self.utilisation or usual.utilisation)
