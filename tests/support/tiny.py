"""Tiny random language models with a small tokenizer, built offline."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

# Each of these is one token after a space. Any other text falls back to pieces and bytes.
WORDS = """the a an of is was and to in on at he she it they we I my saw said likes has went opened near very old new
big small red blue good bad dog cat horse bird fish cow car table chair door book house road tree river city food water
capital France Paris animal favourite day work read sit down long yes no one two three The A My She He It""".split()  # noqa: SIM905
START, END = "<s>", "</s>"
CHAT = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
SETTINGS = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": {**_GROUPED, "head_dim": 8},
    "mistral": {**_GROUPED, "sliding_window": 4},
    "gemma2": {
        **_GROUPED,
        "head_dim": 8,
        "sliding_window": 4,
        "query_pre_attn_scalar": 8,
        "final_logit_softcapping": 0.5,
        "attn_logit_softcapping": 1.0,
    },
}


@cache
def _vocabulary():
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[START, END], initial_alphabet=alphabet, show_progress=False)
    pieces.train_from_iterator([f" {word}" for word in WORDS] + [word for word in WORDS if word.istitle()], trainer)
    return pieces.to_str()


def tokenizer(start_token=False):
    """Byte-level, with a chat template. With `start_token` it puts `<s>` before every text."""
    pieces = Tokenizer.from_str(_vocabulary())
    if start_token:
        pieces.post_processor = processors.TemplateProcessing(single=f"{START} $A", special_tokens=[(START, 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, bos_token=START, eos_token=END, chat_template=CHAT
    )


def model(architecture="gpt2", *, layers=4, width=32, context=128, seed=0, **settings):
    """Blocks are `transformer.h.N` in GPT-2, `gpt_neox.layers.N` in GPT-NeoX, and `model.layers.N` in the rest."""
    shape = {
        "vocab_size": len(tokenizer()),
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "max_position_embeddings": context,
        "initializer_range": 0.15,  # at the usual 0.02, attention is near uniform and hides faults in it
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(architecture, **shape | SETTINGS.get(architecture, {}) | settings)
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def save(folder, architecture="gpt2", *, start_token=False, **settings):
    """Write a model and its tokenizer where `[model] source` can name them. Returns the folder."""
    model(architecture, **settings).save_pretrained(folder)
    tokenizer(start_token).save_pretrained(folder)
    return folder
