"""What counts as a secret, and how messages and stored settings are kept free of them.

A secret is the login or the query of a URL, the value of an environment variable that is named like a credential, or
an argument of the user's own code that came from the environment or is named like a credential. The trainer's own
settings, such as paths and learning rates, are stored as they are wherever they came from, since they define the run.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

HIDDEN = "***"
_SHORTEST = 8  # A shorter value would also match ordinary text.
_USER_CODE = re.compile(r"(callbacks|loss\.terms)\.[^.]+\.(?!_target_$)")
_CREDENTIAL = "SECRET|PASSWORD|PASSWD|WEBHOOK|CONNECTION_STRING|AUTHORIZATION|(API|ACCESS|ACCOUNT|PRIVATE|S3)[_-]?KEY"
_CREDENTIAL_VARIABLE = re.compile(f"{_CREDENTIAL}|TOKEN$", re.IGNORECASE)
_CREDENTIAL_ARGUMENT = re.compile(f"{_CREDENTIAL}|CREDENTIAL|^AUTH$", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_FROM_ENVIRONMENT = "${oc.env:"
# A password may hold any character. A name by itself is a secret only over HTTP: Azure and SSH put an account there.
_LOGIN = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)\S*@|(?:(?<=http://)|(?<=https://))[^\s/@]+@")
# A query runs to the next space, less the punctuation of the sentence around it.
_QUERY = re.compile(r"(://[^\s?#]*[?#])[\w.%&-]+=\S*?(?=[]'\",.;:)}]*(?:\s|$))")

_interpolated: list[tuple[str, Any, str]] = []  # arguments from the environment: key, value, and text as written
_values: set[str] = set()  # the secrets among the arguments of the user's code


def redact_urls(text: str) -> str:
    """Hide the logins and the queries of the URLs in a text."""
    return _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub(f"{HIDDEN}@", text))


def redact(text: str) -> str:
    """Hide every secret in a message."""
    for value in sorted({*_credential_variables().values(), *_values}, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return redact_urls(text)


def note_interpolation(key: str, value: Any, written: str) -> None:
    """Record that the setting `key` has `value`, which came from the environment through the text `written`."""
    if not _USER_CODE.match(key):
        return
    if (key, value, written) not in _interpolated:
        _interpolated.append((key, value, written))
    for name in re.findall(r"oc\.env:\W*(\w+)", written):
        _note_value(os.environ.get(name))
    if not isinstance(value, str):  # as `oc.decode` gives
        _note_value(value)


def note_secrets(settings: dict[str, Any]) -> None:
    """Keep out of messages the arguments of the user's code that are named like credentials."""
    redact_settings(settings)


def redact_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return nested or flat settings as they may be stored or sent. Whatever records settings goes through here.

    A secret from the environment becomes its reference, such as `${oc.env:NAME}`, and any other becomes `***`.
    """
    variables = _credential_variables()

    def stored(key: str, value: Any) -> Any:
        written = next((text for *setting, text in _interpolated if setting == [key, value]), None)
        if written is not None:
            return _without_written_credentials(written)
        if not isinstance(value, str):
            return _hidden(value) if _is_credential(key, value) else value
        text = _with_references(value, variables)
        if _is_credential(key, text):
            return _hidden(text)
        return _without_written_credentials(text) if _USER_CODE.match(key) else text

    return dict(_map_settings(stored, settings))


def resolve_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """Read the secrets of stored settings from the environment again. Those that it lacks stay as they were stored."""

    def read(key: str, written: Any) -> Any:
        if not isinstance(written, str) or "${" in _REFERENCE.sub("", written):
            return written  # Only plain references are read. Any other interpolation needs its command line.
        text = _REFERENCE.sub(lambda match: os.environ.get(match[1], match[0]), written)
        if text != written:
            note_interpolation(key, text, written)
        return text

    return dict(_map_settings(read, settings))


def describe_missing_secrets(settings: dict[str, Any]) -> list[str]:
    """For each argument of the user's code that is still as `storable` left it, say how to give it."""
    advice = []

    def check(key: str, value: Any) -> Any:
        if not isinstance(value, str) or not _USER_CODE.match(key):
            return value
        unset = [name for name in _REFERENCE.findall(value) if name not in os.environ]
        needs_command = _FROM_ENVIRONMENT in value and "${" in _REFERENCE.sub("", value)
        if unset:
            advice.append(f"Set the environment variable {unset[0]}, or give {key} again.")
        elif needs_command or re.search(r"^\*{3}$|://\*{3}@|[?#]\*{3}", value):
            advice.append(f"Give {key} again, best as '${{oc.env:NAME}}'.")
        return value

    _map_settings(check, settings)
    return advice


def _is_credential(key: str, value: Any) -> bool:
    """Return whether an argument of the user's code is named like a credential, and holds one in plain text."""
    if not _USER_CODE.match(key) or not value or isinstance(value, bool) or _FROM_ENVIRONMENT in str(value):
        return False
    name = key.rpartition(".")[2]
    if name.lower().endswith("token"):  # which may as well be a token of the vocabulary
        return isinstance(value, str) and len(value) >= _SHORTEST and not value.startswith("<")
    return bool(_CREDENTIAL_ARGUMENT.search(name))


def _hidden(value: Any) -> str:
    _note_value(value)
    return HIDDEN


def _without_written_credentials(text: str) -> str:
    """Hide a URL's login and query, unless references alone give their values."""
    referred = re.compile(r"\$\{oc\.env:\w+\}(?=@)|[\w.%-]+=\$\{oc\.env:\w+\}&?")
    plain = _REFERENCE.sub("x", re.sub(r"(?<=://)[^\s/:@]*:@", "", referred.sub("", text)))
    return text if redact_urls(plain) == plain else redact_urls(text)


def _note_value(value: Any) -> None:
    """Keep a secret out of messages, and also the parts of it that an error may quote."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _note_value(item)
        return
    text = str(value)
    is_a_folder = os.path.isdir(text) and Path(text).is_absolute()  # noqa: PTH112 (Path raises on a long name)
    if len(text) >= _SHORTEST and not is_a_folder:
        _values.add(text)
        if url := re.fullmatch(r"https?://[^/]*(/[^?]*)(?:\?(.*))?", text):
            _values.update(part for part in url.groups("") if len(part) >= _SHORTEST)


def _credential_variables() -> dict[str, str]:
    named_so = {name: value for name, value in os.environ.items() if _CREDENTIAL_VARIABLE.search(name)}
    return {name: value for name, value in named_so.items() if len(value) >= _SHORTEST}


def _with_references(text: str, variables: dict[str, str]) -> str:
    """Replace the values of these variables by references to them, in one pass and the longest first."""
    names = {value: name for name, value in variables.items()}
    if not names:
        return text
    pattern = "|".join(re.escape(value) for value in sorted(names, key=len, reverse=True))
    return re.sub(pattern, lambda match: f"${{oc.env:{names[match[0]]}}}", text)


def _map_settings(change: Callable[[str, Any], Any], value: Any, key: str = "") -> Any:
    """Apply `change` to each dotted key and its value. It goes on into a dict or a list that `change` leaves alone."""
    changed = change(key, value)
    if changed is not value:
        return changed
    if isinstance(value, dict):
        return {name: _map_settings(change, item, f"{key}.{name}" if key else name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_settings(change, item, f"{key}.{index}") for index, item in enumerate(value)]
    return value
