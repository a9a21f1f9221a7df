"""What a training run is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from ..workers.core.config import EngineConfig, require, require_count

MAX_PROMPT_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    engine: EngineConfig
    output: Path
    work_dir: Path
    minutes: float
    method: str = "eagle3"
    chat_template: str | None = None
    max_tokens: int = 256
    draft_vocab_size: int | None = None
    max_disk_gb: float = 20
    num_workers: int = 1

    def __post_init__(self) -> None:
        require(self.method in ("eagle3", "dflash"), "--method", "eagle3 or dflash", self.method)
        require(0 < self.minutes <= 100_000, "--minutes", "above 0 and at most 100000", self.minutes)
        require(0 < self.max_disk_gb <= 100_000, "--max-disk-gb", "above 0 and at most 100000", self.max_disk_gb)
        require_count("--max-tokens", self.max_tokens, 16, 4096)
        require_count("--draft-vocab-size", self.draft_vocab_size, 16, 2**20)
        require_count("--num-workers", self.num_workers, 1, 256)
        apart = not self.work_dir.is_relative_to(self.output)
        require(apart, "--work-dir", "outside the output folder", str(self.work_dir))
