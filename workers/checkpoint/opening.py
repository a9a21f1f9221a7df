"""Opens a model's weights, in whichever kind of file they are."""

from .files import ModelFiles
from .gguf.weights import GGUFWeights
from .weights import DummyWeights, StoredWeights, Weights


def open_weights(files: ModelFiles, load_format: str, allow_pickle: bool = False) -> Weights:
    quant_config = files.quant_config  # first, so that nothing is fetched for a format that is refused
    if load_format == "dummy":
        return DummyWeights()
    if files.gguf:
        return GGUFWeights(files.gguf.parts, files.gguf.tensors(), quant_config)
    alternating = files.config.get("model_type") == "gpt_oss"
    return StoredWeights(files.weight_files(allow_pickle), quant_config, files.tensor_name, alternating)
