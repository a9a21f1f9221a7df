"""The engine's settings. Each is an argument of `LLM`, a flag of `outrider serve` and a key of its config file."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, cast, get_args, get_origin

from ...parallel.layout import ParallelConfig
from .draft_tree import MAX_NODES, MAX_WIDTH
from .errors import StartupError

DType = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]
LoadFormat = Literal["auto", "safetensors", "gguf", "dummy"]
Quantization = Literal["none", "int4", "int8", "fp8"]
# vLLM's names for what a checkpoint says itself.
StoredFormat = Literal[
    "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "modelopt", "modelopt_fp4", "gguf"
]
KVCacheDType = Literal["auto", "int8", "int8_per_token_head", "fp8", "fp8_e4m3", "fp8_per_token_head"]
Device = Literal["auto", "cpu", "cuda"]
GenerationConfig = Literal["auto", "vllm"]
Method = Literal[
    "auto",
    "none",
    "ngram",
    "suffix",
    "recycling",
    "draft_model",
    "eagle",
    "eagle3",
    "mtp",
    "dflash",
    "dspark",
    "self_draft",
]
Pooling = Literal["auto", "last", "mean"]
Role = Literal["mixed", "prefill", "decode"]
AcceptanceRule = Literal["exact", "rejection", "threshold", "simulated"]
USUAL_ADAPTER_SLOTS = 4


def setting(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def require(holds: bool, name: str, rule: str, value: object) -> None:
    if not holds:
        raise StartupError(f"{name} must be {rule}, not {value!r}")


def require_count(name: str, value: object, lowest: int, highest: int) -> None:
    fits = value is None or (isinstance(value, int) and lowest <= value <= highest)
    require(fits, name, f"a whole number from {lowest} to {highest}", value)


def require_choices(config: Any, prefix: str = "") -> None:
    for option in fields(config):
        if get_origin(option.type) is Literal:
            choices = get_args(option.type)
            value = getattr(config, option.name)
            require(value in choices, prefix + option.name, f"one of {', '.join(choices)}", value)


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: Method = "auto"
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = None
    tree_width: int | None = None
    tree_depth: int | None = None
    adaptive: bool = True
    remember_replies: bool | None = None  # None: in a server, only for requests that have a cache_salt
    acceptance: AcceptanceRule = "exact"
    acceptance_threshold: float | None = None
    simulated_length: float | None = None

    def __post_init__(self) -> None:
        require_choices(self, "speculative_config.")
        require_count("num_speculative_tokens", self.num_speculative_tokens, 1, MAX_NODES)
        require_count("tree_width", self.tree_width, 1, MAX_WIDTH)
        require_count("tree_depth", self.tree_depth, 1, MAX_NODES)
        if self.method in ("draft_model", "eagle", "eagle3", "dflash", "dspark") and not self.model:
            raise StartupError(f"speculative_config.method is {self.method}, which needs speculative_config.model")
        if self.method in ("none", "ngram", "suffix", "recycling", "self_draft") and self.model:
            raise StartupError(f"speculative_config.method is {self.method}, which takes no speculative_config.model")
        for rule, name, lowest, highest in (
            ("threshold", "acceptance_threshold", 0.001, 1),
            ("simulated", "simulated_length", 1, MAX_NODES + 1),
        ):
            if (value := getattr(self, name)) is not None and self.acceptance != rule:
                raise StartupError(f'{name} has a meaning only with "acceptance": "{rule}"')
            fits = isinstance(value, int | float) and lowest <= value <= highest
            require(fits or self.acceptance != rule, name, f"a number from {lowest} to {highest}", value)
        if self.acceptance == "rejection" and self.tree_width not in (None, 1):
            raise StartupError("rejection sampling verifies chains, so tree_width must be 1")

    @property
    def uses_lookup(self) -> bool:
        """Rejection sampling must verify just what the drafter drew."""
        is_wanted = self.method in ("auto", "ngram", "suffix", "dflash", "dspark", "self_draft")
        return is_wanted and self.acceptance != "rejection"

    @property
    def fixed_width(self) -> int | None:
        return 1 if self.acceptance == "rejection" else self.tree_width


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str
    pinned_prompts: tuple[tuple[int, ...], ...] = ()  # token ids whose KV is computed first and never dropped
    role: Role = "mixed"
    revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    tokenizer: str | None = setting(None, "Folder or hub id to take the tokenizer from. Default: the model.")
    download_dir: str | None = setting(None, "Where hub models are cached. Default: Hugging Face's cache.")
    device: Device = setting("auto", "auto, cpu or cuda. Default: a GPU if there is one.")
    dtype: DType = setting("auto", "Type of the weights and, by default, the KV cache. Default: the checkpoint's.")
    quantization: Literal[Quantization, StoredFormat] = setting(
        "none", "int4, int8, or fp8 on a GPU: round the weights as they load."
    )
    kv_cache_dtype: KVCacheDType = setting("auto", "int8 or fp8: keep keys and values in 8 bits. Default: dtype.")
    deterministic: bool = setting(True, "Give the same tokens in any batch. Default: on; off is faster on a GPU.")
    load_format: LoadFormat = setting("auto", "'dummy' makes up random weights and downloads none.")
    hf_overrides: dict[str, Any] | None = setting(None, "JSON that replaces keys of the model's config.json.")
    generation_config: GenerationConfig = setting("auto", "'vllm' ignores the model's own sampling defaults.")
    max_model_len: int | None = setting(None, "Longest prompt plus reply, in tokens. Default: the model's.")
    max_num_seqs: int | None = setting(None, "Requests running at once. Default: 64 on CPU, 256 on GPU.")
    max_num_batched_tokens: int | None = setting(None, "Tokens in one step. Default: 256 on CPU, 8192 on GPU.")
    block_size: int = setting(16, "Tokens in a KV block: a power of two up to 256. Default: 16.")
    gpu_memory_utilization: float = setting(0.9, "Share of the GPU's memory to fill. Default: 0.9.")
    kv_cache_tokens: int | None = setting(None, "Size of the KV pool. Default: from the memory left after warm-up.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV of prompts that start alike. Default: on.")
    enforce_eager: bool = setting(False, "Record no graphs, and launch every kernel from Python.")
    async_scheduling: bool | None = setting(None, "Plan each step while the last one runs. Default: on a GPU.")
    cpu_threads: int | None = setting(None, "Kernel threads of each CPU rank. Default: its share of the cores.")
    tensor_parallel_size: int = setting(1, "Ranks that split each layer between them. Default: 1.")
    data_parallel_size: int = setting(1, "Groups of TP ranks in a replica, each with its own requests. Default: 1.")
    enable_expert_parallel: bool = setting(False, "Spread a mixture's experts over all ranks of a replica.")
    lora_modules: tuple[str, ...] = setting((), "LoRA adapters, each as NAME=FOLDER.")
    max_loras: int | None = setting(None, "Adapters that one batch may mix. Default: 4.")
    max_lora_rank: int = setting(16, "The highest rank of an adapter. Default: 16.")
    pooling: Pooling = setting("auto", "last or mean, for embeddings. Default: the checkpoint's, or last.")
    speculative_config: SpeculativeConfig = setting(
        SpeculativeConfig(), "JSON with method, model, num_speculative_tokens and more."
    )

    def __post_init__(self) -> None:
        require_choices(self)
        require(self.block_size in [2**n for n in range(9)], "block_size", "a power of two up to 256", self.block_size)
        require_count("block_size", self.block_size, 1, 256)
        require_count("max_model_len", self.max_model_len, 2, 2**24)
        require_count("max_num_seqs", self.max_num_seqs, 1, 4096)
        require_count("max_num_batched_tokens", self.max_num_batched_tokens, 1, 2**17)
        require_count("kv_cache_tokens", self.kv_cache_tokens, self.block_size, 2**31 - 1)
        require_count("cpu_threads", self.cpu_threads, 1, 1024)
        require_count("tensor_parallel_size", self.tensor_parallel_size, 1, 128)
        require_count("data_parallel_size", self.data_parallel_size, 1, 256)
        listed = isinstance(self.lora_modules, list | tuple) and all(
            isinstance(entry, str) for entry in self.lora_modules
        )
        require(listed, "lora_modules", "a list of NAME=FOLDER", self.lora_modules)
        require_count("max_loras", self.max_loras, 1, 256)
        require_count("max_lora_rank", self.max_lora_rank, 1, 512)
        share = self.gpu_memory_utilization
        require(
            isinstance(share, int | float) and 0 < share <= 1, "gpu_memory_utilization", "above 0 and at most 1", share
        )

    @property
    def rounding(self) -> Quantization:
        """What the weights are rounded to as they load."""
        return cast(Quantization, self.quantization) if self.quantization in get_args(Quantization) else "none"

    @property
    def adapter_slots(self) -> int:
        return self.max_loras or (USUAL_ADAPTER_SLOTS if self.lora_modules else 0)

    @property
    def layout(self) -> ParallelConfig:
        return ParallelConfig(self.tensor_parallel_size, self.data_parallel_size, self.enable_expert_parallel)
