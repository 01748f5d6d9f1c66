"""The labels that top examples suggest: the few words on which a latent fires hardest."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Any, cast

from defeater.progress import task
from defeater.protocols.running.session import Session
from defeater.protocols.search.profiles import SHOWN, describe, observe
from defeater.study.audit import Suggestion
from defeater.study.corpus import is_held_out
from defeater.study.item import Item
from defeater.study.labels import Label

if TYPE_CHECKING:
    from defeater.backends.language.model import LanguageModel
    from defeater.sae.dictionary import Dictionary

_ROW_TOKENS = 32
_WORDS_A_LABEL = 3


def suggest_labels(session: Session, sae: "Dictionary", site: str, rule: Suggestion) -> list[dict[str, Any]]:
    """The latents whose top examples agree best, one for each leading word. Nothing here steers."""
    with task("Reading top examples"):
        items = session.record.items("discovery") or _samples(session, rule)
        [observed] = observe(session.backend, items, [site], "all")
        profiles = describe(sae, observed, items, sae.directions.any(dim=1).nonzero()[:, 0].tolist())
    whole_words = {word for item in items for word in re.findall(r"(?<= )[^\W\d_]{3,}(?![\w'\u2019])", item.prompt)}
    nameable = {word for word in whole_words if Label(latent=0, label=word).words()}

    found = []
    for profile in profiles:
        counts: Counter[str] = Counter()
        for token, count in profile.tokens:
            counts[token.strip()] += count
        words = [word for word, _ in counts.most_common() if word in nameable][:_WORDS_A_LABEL]
        if (agreement := sum(counts[word] for word in words) / SHOWN) >= rule.agreement:
            found.append((agreement, profile.top[0].activation, words, profile))
    by_word: dict[str, dict[str, Any]] = {}
    for *_, words, profile in sorted(found, key=lambda entry: entry[:2], reverse=True):
        top = [token for token, count in profile.tokens for _ in range(count)]
        by_word.setdefault(words[0].casefold(), {"latent": profile.latent, "label": ", ".join(words), "top": top})
    return list(by_word.values())[: rule.count]


def _samples(session: Session, rule: Suggestion) -> list[Item]:
    model, held_out = cast("LanguageModel", session.backend), session.record.held_out_fingerprints()
    rows = model.sample_corpus(-(-rule.tokens // _ROW_TOKENS), _ROW_TOKENS, rule.seed)
    texts = model.tokenizer.batch_decode(rows, skip_special_tokens=True)
    return [
        Item(f"sample-{n}", text) for n, text in enumerate(texts) if text.strip() and not is_held_out(text, held_out)
    ]
