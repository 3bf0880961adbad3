"""What counts as a secret, and how messages and stored settings are kept free of secrets.

A secret is any of these:

- the login or the query of a URL;
- the value of an environment variable that is named like a credential;
- an argument of a callback or a loss term (the user's code) that came from the environment, or that is named like a
  credential.

The trainer's own settings, such as paths and learning rates, are stored as they are wherever they came from, since they
define the run. A stored secret becomes a reference such as `${oc.env:NAME}` if it came from the environment, so that a
resume can read it again. Any other secret becomes `***`.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HIDDEN = "***"

USER_CODE_SECTIONS = ("callbacks", "loss.terms")
"""The sections of the settings whose entries name the user's own classes. No schema describes their keys."""

# A shorter value would also match ordinary text.
_MIN_SECRET_LENGTH = 8

# The dotted key of an argument of the user's code. `_target_` names the class, and is not an argument.
_USER_CODE_ARGUMENT = re.compile(rf"({'|'.join(map(re.escape, USER_CODE_SECTIONS))})\.[^.]+\.(?!_target_$)")

_CREDENTIAL = "SECRET|PASSWORD|PASSWD|WEBHOOK|CONNECTION_STRING|AUTHORIZATION|(API|ACCESS|ACCOUNT|PRIVATE|S3)[_-]?KEY"
_CREDENTIAL_VARIABLE = re.compile(f"{_CREDENTIAL}|TOKEN$", re.IGNORECASE)
_CREDENTIAL_ARGUMENT = re.compile(f"{_CREDENTIAL}|CREDENTIAL|^AUTH$", re.IGNORECASE)

# A plain reference to an environment variable, with no default value and nothing nested.
_ENV_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_ENV_PREFIX = "${oc.env:"

# The `user:password@` of a URL, where the password may hold any character. A bare `name@` is a secret only over HTTP,
# since Azure and SSH put an account's name there.
_URL_LOGIN = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)\S*@|(?:(?<=http://)|(?<=https://))[^\s/@]+@")
# The `?key=value...` of a URL. It runs to the next space, without the punctuation of the sentence around it.
_URL_QUERY = re.compile(r"(://[^\s?#]*[?#])[\w.%&-]+=\S*?(?=[]'\",.;:)}]*(?:\s|$))")
# A password, or a query's parameter, whose value is a reference.
_REFERENCE_IN_URL = re.compile(r"\$\{oc\.env:\w+\}(?=@)|[\w.%-]+=\$\{oc\.env:\w+\}&?")
_LOGIN_WITHOUT_PASSWORD = re.compile(r"(?<=://)[^\s/:@]*:@")
# `HIDDEN` in place of a whole value, of a URL's login, or of its query.
_HIDDEN_PART = re.compile(r"^\*{3}$|://\*{3}@|[?#]\*{3}")


@dataclass(frozen=True)
class _Interpolation:
    """An argument of the user's code whose value came from the environment."""

    key: str
    value: Any
    written: str
    """The setting's text before it was resolved, such as `${oc.env:NAME}`."""


# What this process has learned from its settings. Secrets are only ever added.
_interpolations: list[_Interpolation] = []
_secret_values: set[str] = set()


def redact(text: str) -> str:
    """Hide every secret in a message."""
    values = {*_credential_variables().values(), *_secret_values}
    # The longest goes first, since one secret may contain another.
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return redact_urls(text)


def redact_urls(text: str) -> str:
    """Hide the logins and the queries of the URLs in a text."""
    text = _URL_LOGIN.sub(f"{HIDDEN}@", text)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", text)


def redact_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return nested or flat settings as they may be stored or sent. Whatever records settings goes through here.

    The secrets that it finds are also kept out of all later messages.
    """
    variables = _credential_variables()
    return dict(_map_settings(lambda key, value: _redact_setting(key, value, variables), settings))


def register_secrets(settings: dict[str, Any]) -> None:
    """Keep out of all later messages the arguments of the user's code that are named like credentials."""
    # Redacting registers each secret that it finds.
    redact_settings(settings)


def register_interpolation(key: str, value: Any, written: str) -> None:
    """Record that the setting `key` has `value`, which came from the environment through the text `written`."""
    if not _USER_CODE_ARGUMENT.match(key):
        return
    interpolation = _Interpolation(key, value, written)
    if interpolation not in _interpolations:
        _interpolations.append(interpolation)
    for variable in re.findall(r"oc\.env:\W*(\w+)", written):
        _register_value(os.environ.get(variable))
    # `oc.decode` turns a variable's text into a number, a list or a dict, which messages would quote in that form.
    if not isinstance(value, str):
        _register_value(value)


def resolve_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill in the `${oc.env:NAME}` references of stored settings. One whose variable is unset stays as it is."""
    return dict(_map_settings(_resolve_setting, settings))


def describe_missing_secrets(settings: dict[str, Any]) -> list[str]:
    """For each argument of the user's code that is still redacted, return a sentence on how to supply it."""
    advice = []

    def add_advice(key: str, value: Any) -> Any:
        if not isinstance(value, str) or not _USER_CODE_ARGUMENT.match(key):
            return value
        unset_variables = [name for name in _ENV_REFERENCE.findall(value) if name not in os.environ]
        needs_command_line = _ENV_PREFIX in value and _has_other_interpolation(value)
        if unset_variables:
            advice.append(f"Set the environment variable {unset_variables[0]}, or give {key} again.")
        elif needs_command_line or _HIDDEN_PART.search(value):
            advice.append(f"Give {key} again, best as '${{oc.env:NAME}}'.")
        return value

    _map_settings(add_advice, settings)
    return advice


def _redact_setting(key: str, value: Any, variables: dict[str, str]) -> Any:
    """Return one setting as it may be stored. `variables` are the credentials in the environment."""
    for interpolation in _interpolations:
        if (interpolation.key, interpolation.value) == (key, value):
            return _redact_literal_urls(interpolation.written)

    if isinstance(value, str):
        value = _replace_by_references(value, variables)
    if _is_plain_credential(key, value):
        _register_value(value)
        return HIDDEN
    if isinstance(value, str) and _USER_CODE_ARGUMENT.match(key):
        return _redact_literal_urls(value)
    return value


def _resolve_setting(key: str, written: Any) -> Any:
    """Fill in a stored setting's plain references. Any other interpolation needs the command line that gave it."""
    if not isinstance(written, str) or _has_other_interpolation(written):
        return written
    text = _ENV_REFERENCE.sub(lambda match: os.environ.get(match[1], match[0]), written)
    if text != written:
        register_interpolation(key, text, written)
    return text


def _has_other_interpolation(text: str) -> bool:
    """Return whether a text has an interpolation that is not a plain reference to the environment."""
    return "${" in _ENV_REFERENCE.sub("", text)


def _is_plain_credential(key: str, value: Any) -> bool:
    """Return whether an argument of the user's code is named like a credential, and holds one in plain text."""
    if not _USER_CODE_ARGUMENT.match(key):
        return False
    if not value or isinstance(value, bool) or _ENV_PREFIX in str(value):
        return False
    name = key.rpartition(".")[2]
    if name.lower().endswith("token"):
        # It may as well be a token of the vocabulary, such as an id or `<|return|>`.
        return isinstance(value, str) and len(value) >= _MIN_SECRET_LENGTH and not value.startswith("<")
    return _CREDENTIAL_ARGUMENT.search(name) is not None


def _redact_literal_urls(text: str) -> str:
    """Hide a URL's login and query, unless references to the environment give all their values."""
    # Take the references out, and see whether what is left still has anything to hide.
    literal = _REFERENCE_IN_URL.sub("", text)
    literal = _LOGIN_WITHOUT_PASSWORD.sub("", literal)
    literal = _ENV_REFERENCE.sub("x", literal)
    if redact_urls(literal) == literal:
        return text
    return redact_urls(text)


def _register_value(value: Any) -> None:
    """Keep a secret out of all later messages, and also the parts of it that an error may quote."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _register_value(item)
        return

    text = str(value)
    is_folder = os.path.isdir(text) and Path(text).is_absolute()  # noqa: PTH112 (Path raises on a long name)
    if len(text) < _MIN_SECRET_LENGTH or is_folder:
        return
    _secret_values.add(text)

    # An HTTP library's errors quote a URL's path and query without its host.
    url = re.fullmatch(r"https?://[^/]*(/[^?]*)(?:\?(.*))?", text)
    if url:
        _secret_values.update(part for part in url.groups("") if len(part) >= _MIN_SECRET_LENGTH)


def _credential_variables() -> dict[str, str]:
    """Return the environment variables that are named like credentials, with their values."""
    return {
        name: value
        for name, value in os.environ.items()
        if _CREDENTIAL_VARIABLE.search(name) and len(value) >= _MIN_SECRET_LENGTH
    }


def _replace_by_references(text: str, variables: dict[str, str]) -> str:
    """Replace the values of these variables by references to them, in one pass and the longest first."""
    if not variables:
        return text
    name_by_value = {value: name for name, value in variables.items()}
    longest_first = sorted(name_by_value, key=len, reverse=True)
    pattern = "|".join(map(re.escape, longest_first))
    return re.sub(pattern, lambda match: f"${{oc.env:{name_by_value[match[0]]}}}", text)


def _map_settings(change: Callable[[str, Any], Any], value: Any, key: str = "") -> Any:
    """Replace each value by `change(dotted_key, value)`. Where that returns the same dict or list, recurse into it."""
    changed = change(key, value)
    if changed is not value:
        return changed
    if isinstance(value, dict):
        mapped = {}
        for name, item in value.items():
            mapped[name] = _map_settings(change, item, f"{key}.{name}" if key else name)
        return mapped
    if isinstance(value, list | tuple):
        return [_map_settings(change, item, f"{key}.{index}") for index, item in enumerate(value)]
    return value
