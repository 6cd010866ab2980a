"""The preflight's codes, as `preflight.accept` knows them. Each is declared by the rule that gives it."""

import importlib

from segpilot.text import did_you_mean


def declared_codes() -> dict[str, bool]:
    """Every code that a rule declares, and whether it is fatal."""
    # The rules are plugged in from above, so they are found by name, and only when a config accepts something.
    rules = importlib.import_module("segpilot.preflight.rules").all_rules()
    fatal: dict[str, bool] = {}
    for rule in rules:
        for code in rule.codes:
            fatal[code] = fatal.get(code, False) or rule.fatal
    return fatal


def why_not_acceptable(code: str) -> str | None:
    """What is wrong with `code` as an entry of `preflight.accept`. None if it may stand there."""
    fatal = declared_codes()
    if code not in fatal:
        acceptable = [known for known in fatal if not fatal[known]]
        return f"{code} is no finding's code.{did_you_mean(code, acceptable)}"
    if fatal[code]:
        return f"{code} would crash training; cure it, or list the cases in data.exclude"
    return None
