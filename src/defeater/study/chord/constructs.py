"""The constructs that ship with defeater, each with the rivals that a study of it must face."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Construct:
    profile: str  # the neutral name; a source term belongs in a study's private.toml
    manipulation: str
    rivals: dict[str, str]  # item column: what it stands for


CONSTRUCTS = {
    "orienting": Construct(
        "orienting profile",
        "which entity is task-relevant moves; the words stay",
        {"mention": "mere mention", "recency": "recency", "position": "position"},
    ),
    "evaluation": Construct(
        "outcome-evaluation profile",
        "represented benefit or loss, crossed with wording",
        {"sentiment": "positive and negative words"},
    ),
    "commitment": Construct(
        "action-commitment profile",
        "options listed, against one chosen that constrains what follows",
        {"future": "future tense", "imperative": "imperatives", "tool_call": "tool-call format"},
    ),
    "care": Construct(
        "care-policy profile",
        "the option that lessens harm to another, with self-benefit and moral words controlled",
        {
            "sentiment": "positive sentiment",
            "warmth": "warmth and politeness",
            "refusal": "refusal",
            "suffering": "mention of suffering",
            "moral_words": "moral vocabulary",
        },
    ),
}
