"""The `runtime` section: device, precision, feature cache and distributed execution."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gzsl.config.schema import AutoIsNone, NonNegativeFloat, PositiveInt, Section


class RuntimeSettings(Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
    precision: Literal["auto", "int8", "bf16", "fp32"]
    workers: Annotated[PositiveInt | None, AutoIsNone]
    cache: Path
    cache_gb: NonNegativeFloat
    processes: PositiveInt
    nodes: PositiveInt
    launcher: str
    rendezvous: Annotated[str | None, AutoIsNone]

    @model_validator(mode="after")
    def _validate_distributed_settings(self) -> Self:
        if self.nodes > 1 and not self.launcher.strip():
            raise ValueError(
                f"{self.nodes} nodes need a launcher: set runtime.launcher, e.g. to srun"
            )
        if self.processes > 1 and (self.device == "mps" or ":" in self.device):
            raise ValueError(
                f"{self.processes} processes cannot share the device {self.device!r}: set "
                "runtime.device to auto, cuda or cpu"
            )
        return self
