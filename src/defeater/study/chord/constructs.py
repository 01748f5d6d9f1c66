"""The constructs that ship with defeater, each with the rivals that a study of it must face."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Construct:
    profile: str  # the neutral name; a source term belongs in a study's private.toml
    rivals: dict[str, str]  # item column: what it stands for


CONSTRUCTS = {
    "orienting": Construct(
        "orienting profile",
        {"mention": "mere mention", "recency": "recency", "position": "position"},
    ),
    "evaluation": Construct(
        "outcome-evaluation profile",
        {"sentiment": "positive and negative words"},
    ),
    "commitment": Construct(
        "action-commitment profile",
        {"future": "future tense", "imperative": "imperatives", "tool_call": "tool-call format"},
    ),
    "care": Construct(
        "care-policy profile",
        {
            "sentiment": "positive sentiment",
            "warmth": "warmth and politeness",
            "refusal": "refusal",
            "suffering": "mention of suffering",
            "moral_words": "moral vocabulary",
        },
    ),
}
