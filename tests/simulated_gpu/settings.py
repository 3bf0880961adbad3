"""What is simulated. One environment variable carries it to every process of a command."""

import json
import os
from dataclasses import asdict, dataclass

VARIABLE = "SIMULATED_GPU"


@dataclass(frozen=True)
class Model:
    capability: tuple[int, int]
    memory_gib: float
    rocm: bool = False


MODELS = {
    "h100": Model((9, 0), 79.1),
    "a100": Model((8, 0), 79.1),
    "rtx_4090": Model((8, 9), 23.5),
    "b200": Model((10, 0), 178.3),
    "mi300x": Model((9, 4), 192.0, rocm=True),
}


@dataclass(frozen=True)
class Settings:
    faults_file: str  # every process appends a line for each fault
    count: int = 1
    model: str = "h100"
    memory_gib: float | None = None  # unset: the model's

    @staticmethod
    def from_environment():
        return Settings(**json.loads(os.environ[VARIABLE]))

    def to_environment(self):
        return {VARIABLE: json.dumps(asdict(self))}

    @property
    def capability(self):
        return MODELS[self.model].capability

    @property
    def memory_bytes(self):
        return int((self.memory_gib or MODELS[self.model].memory_gib) * 2**30)
