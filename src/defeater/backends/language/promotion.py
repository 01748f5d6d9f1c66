"""Which next tokens a direction makes likelier, read from the model itself and so from any site."""

from collections.abc import Sequence

import torch
from torch import Tensor

from defeater.backends.language.model import LanguageModel
from defeater.backends.runtime.hooks import twin, visiting

_DOSE = 0.2  # of the activation's norm
_PROMPTS, _TOKENS_READ = 4, 24
_SHOWN = 8


@torch.no_grad()
def promoted(model: LanguageModel, site: str, directions: Tensor, prompts: Sequence[str]) -> list[list[str]]:
    """For each direction, the tokens whose log-probability rises most when it is added at the prompts' last token."""
    pushes = torch.cat([torch.zeros_like(directions[:1]), _DOSE * torch.nn.functional.normalize(directions)])

    def push(_: Tensor, written: Tensor) -> Tensor:
        rows = written.reshape(len(pushes), -1, written.shape[-1]).to(torch.float32, copy=True)
        rows[:, -1] += pushes.to(rows.device) * rows[:, -1].norm(dim=-1, keepdim=True)
        return rows.to(written.dtype).view_as(written)

    network, levels = twin(model.model), []
    with visiting(network, [(site, push)]):
        for ids in model.tokenize(prompts[:_PROMPTS]):
            rows = torch.tensor([model.start + ids[-_TOKENS_READ:]] * len(pushes), device=model.device)
            logits = network(input_ids=rows, use_cache=False, logits_to_keep=1).logits
            levels.append(logits[:, -1, : len(model.tokenizer)].float().log_softmax(-1))
    mean = torch.stack(levels).mean(0)
    best = (mean[1:] - mean[0]).topk(min(_SHOWN, mean.shape[1])).indices
    return [[model.tokenizer.decode([token]) for token in row] for row in best.tolist()]
