"""What a tokenizer's files say beyond its ids: the roles of special tokens, where answers end, and the templates."""

from dataclasses import dataclass, field
from typing import Any

ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
TEMPLATE_KEY = "chat_template"  # of tokenizer_config.json
STOPS_KEY, ADDED_KEY = "stop_tokens", "added_for_training"  # our own there
DEFAULT, FOR_TOOLS = "default", "tool_use"  # the names of templates that transformers chooses by itself


@dataclass(frozen=True)
class Conventions:
    """Tokens are spelt out, and the tokenizer has each of them."""

    roles: dict[str, str] = field(default_factory=dict)
    stops: list[str] = field(default_factory=list)
    templates: dict[str, str] = field(default_factory=dict)  # Jinja, by name
    added: list[str] = field(default_factory=list)  # the last special tokens, which a run has given it

    def to_settings(self) -> dict[str, Any]:
        """For tokenizer_config.json."""
        settings: dict[str, Any] = {**self.roles, STOPS_KEY: self.stops, ADDED_KEY: self.added}
        if list(self.templates) == [DEFAULT]:
            settings[TEMPLATE_KEY] = self.templates[DEFAULT]
        elif self.templates:
            settings[TEMPLATE_KEY] = [{"name": name, "template": text} for name, text in self.templates.items()]
        return settings
