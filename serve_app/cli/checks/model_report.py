"""What `outrider doctor MODEL` says of a model on this machine."""

import torch

from ....parallel.topology import spare_host_memory
from ....workers.checkpoint.checkpoint import Checkpoint
from ....workers.checkpoint.footprint import footprint_of, num_parameters
from ....workers.core.config import EngineConfig
from ....workers.spec_decode.self_draft import suits_a_copy
from ...text.detection import reasoning_parser_for, tool_call_parser_for
from ...text.tokenizer import Tokenizer

_USUAL_TOKENS = 8192


def model_facts(checkpoint: Checkpoint, device: torch.device) -> dict[str, str]:
    model = checkpoint.model_config
    is_gpu = device.type == "cuda"
    footprint = footprint_of(checkpoint, reads_fp8=is_gpu)
    num_tokens = min(_USUAL_TOKENS, checkpoint.max_model_len)
    needed = footprint.total(num_tokens)
    free = torch.cuda.mem_get_info(device)[0] if is_gpu else spare_host_memory()
    verdict = "it fits" if needed < free else "it does not fit; take a quantized file, or more devices"
    inputs = "text and images" if checkpoint.vision else "text"
    fixed = f", and up to {footprint.per_request / 2**20:,.1f} MiB a request" if footprint.per_request else ""
    drafters = "lookup"
    if model.mtp:
        drafters += ", and its MTP module if the weights have one"
    elif is_gpu:
        drafters += " and token recycling"
    elif suits_a_copy(EngineConfig(model=""), checkpoint, device):
        drafters += ", and a 4-bit copy of the model if there is room"
    return {
        "served": f"yes, as {checkpoint.family.architecture}, for {inputs}" + ("" if model.has_head else " embeddings"),
        "size": f"{num_parameters(model) / 1e9:.2f} billion parameters, and a context of {checkpoint.max_model_len:,}",
        "weights": _gibibytes(footprint.weights),
        "KV cache": f"{footprint.kv_per_token / 2**10:,.1f} KiB a token{fixed}",
        "memory": f"{_gibibytes(needed)} with {num_tokens:,} tokens, of {_gibibytes(free)} free: {verdict}",
        "drafters": drafters,
        "parsers": _parser_flags(checkpoint),
    }


def _parser_flags(checkpoint: Checkpoint) -> str:
    template = Tokenizer(checkpoint.tokenizer_folder, checkpoint.max_model_len).template.text
    parsers = {
        "--tool-call-parser": tool_call_parser_for(template),
        "--reasoning-parser": reasoning_parser_for(template),
    }
    return " ".join(f"{flag} {name}" for flag, name in parsers.items() if name)


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
