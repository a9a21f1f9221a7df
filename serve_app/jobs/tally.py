"""What a batch came to, for its last words."""

from dataclasses import dataclass, field

from .backlog import Answer

_MOST_SHOWN = 5


@dataclass
class Tally:
    num_lines: int = 0  # those of earlier runs included
    num_failed: int = 0
    first_failures: list[str] = field(default_factory=list)
    num_prompt_tokens: int = 0  # of this run alone
    num_output_tokens: int = 0

    def count(self, failure: str | None) -> None:
        self.num_lines += 1
        if failure:
            self.num_failed += 1
            self.first_failures = [*self.first_failures, failure][:_MOST_SHOWN]

    def add(self, answer: Answer) -> None:
        self.count(answer.error)
        self.num_prompt_tokens += answer.num_prompt_tokens
        self.num_output_tokens += answer.num_output_tokens

    def summary(self, seconds: float) -> str:
        lines = f"{self.num_lines - self.num_failed:,} answered, {self.num_failed:,} failed"
        tokens = f"{self.num_prompt_tokens:,} prompt and {self.num_output_tokens:,} completion tokens"
        return f"{lines}; this run took {seconds:.1f} s for {tokens}"
