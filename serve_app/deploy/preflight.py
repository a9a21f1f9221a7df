"""What can be found wrong with a model before any rank starts, and with no download of weights."""

from ...workers.checkpoint.checkpoint import Checkpoint
from ..settings.options import ServerConfig
from ..text.tokenizer import require_tokenizer


def check_model(config: ServerConfig) -> Checkpoint:
    checkpoint = Checkpoint(config.engine)
    require_tokenizer(checkpoint.tokenizer_folder)
    if config.prefill_engine:
        checkpoint.model_config.fit(config.prefill_engine.layout)
    for files in (checkpoint, checkpoint.drafter):
        if files and files.is_local and config.engine.load_format != "dummy":
            files.weight_files(allow_pickle=files is checkpoint.drafter)
    return checkpoint
