"""QK-clip: a head whose attention logits passed the limit has its queries scaled down after the step."""

from torch import Tensor

from gptoss_train.model.attention import Attention
from gptoss_train.model.transformer import GptOss
from gptoss_train.optim.update import Rescaling


def query_rescalings(model: GptOss, bounds: Tensor, limit: float) -> dict[str, Rescaling]:
    """bounds: [layers, heads], over the whole batch. Keys are left alone, because several heads share them."""
    names = {id(each): name for name, each in model.named_parameters()}
    layers = (each for each in model.modules() if isinstance(each, Attention))
    return {
        names[id(parameter)]: Rescaling(factors, length)
        for layer, wanted in zip(layers, limit / bounds.clamp(min=limit), strict=True)
        for parameter, factors, length in layer.logit_scalers(wanted)
    }
