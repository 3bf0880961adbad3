"""Values that the shipped recipes had in earlier releases. A run that was begun with them keeps them."""

from typing import Any

# Each key's value then, and now.
_RETIRED = {"stages.extend.mixture.long.weight": (0.4, 0.7), "stages.extend.mixture.short.weight": (0.6, 0.3)}


def retired(then: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's flat settings that differ from today's just as its recipe does."""
    return {key: then[key] for key, values in _RETIRED.items() if (then.get(key), now.get(key)) == values}
