"""The usual way to steer and score a picture: a stock pipeline, a forward hook and the stock CLIP processor."""

from contextlib import contextmanager

import torch
import transformers
from torch.nn.functional import normalize


@contextmanager
def adding(module, vectors, rows=slice(None), columns=slice(None), steps=None):
    """Add `[d]`, or `[picture, d]`, to a window of the module's output. It is summed in float32 and rounded once."""
    calls = []

    def hook(_module, _given, output):
        calls.append(None)
        if steps is not None and len(calls) - 1 not in steps:
            return None
        edited = (output[0] if isinstance(output, tuple) else output).clone()
        edited[:, :, rows, columns] += torch.as_tensor(vectors, device=edited.device)[..., None, None]
        return (edited, *output[1:]) if isinstance(output, tuple) else edited

    with module.register_forward_hook(hook):
        yield


class Clip:
    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        self.model = transformers.CLIPModel.from_pretrained(folder, dtype=dtype).to(device)
        self.tokenizer = transformers.CLIPTokenizer.from_pretrained(folder)
        self.processor = transformers.CLIPImageProcessorPil.from_pretrained(folder)
        self.texts = {}

    @torch.no_grad()
    def percent(self, images, texts):
        """100 x cosine, `[image, text]`."""
        for text in set(texts) - set(self.texts):
            tokens = self.tokenizer([text], return_tensors="pt").to(self.model.device)
            self.texts[text] = self.model.get_text_features(**tokens).pooler_output[0].float()
        pixels = self.processor(images=images, return_tensors="pt").pixel_values.to(self.model.device, self.model.dtype)
        seen = self.model.get_image_features(pixel_values=pixels).pooler_output.float()
        return 100 * (normalize(seen) @ normalize(torch.stack([self.texts[text] for text in texts])).T).cpu().numpy()
