"""Files to facts: each case is read once, and reduced to what the rules need to know."""

from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.preflight.scan.case import CaseScan
from segpilot.preflight.scan.facts import CaseFacts


def scan(case: Case, config: Config) -> CaseFacts:
    return CaseScan(config).of_case(case)
