"""From mask files to scores."""

from collections.abc import Sequence

from segpilot.config import Config
from segpilot.config.resolver import annotated_classes
from segpilot.errors import DataError, SegpilotError
from segpilot.evaluation.metrics import score_case, structures_of
from segpilot.evaluation.own_metrics import OwnMetric, load_metrics
from segpilot.evaluation.pairs import Pair, read_pair
from segpilot.evaluation.scores import CaseScores, Scores, StructureScores
from segpilot.parallel import in_parallel
from segpilot.progress import Progress, silent

FAULTS_SHOWN = 5


def score_pairs(pairs: Sequence[Pair], config: Config, progress: Progress = silent) -> Scores:
    """Read and score each pair. If one can't be scored, the error names it, and no mean is taken without it."""
    own_metrics = load_metrics(config)

    def scores_or_fault(pair: Pair) -> CaseScores | str:
        try:
            return _score_pair(pair, config, own_metrics)
        except DataError as error:
            return str(error)

    results = in_parallel("Scoring", scores_or_fault, pairs, progress)
    faults = [result for result in results if isinstance(result, str)]
    if faults:
        heading = f"{len(faults)} of {len(pairs)} cases can't be scored:"
        raise SegpilotError("\n".join([heading, *faults[:FAULTS_SHOWN]]))
    cases = [result for result in results if isinstance(result, CaseScores)]
    return Scores(
        cases=sorted(cases, key=lambda case: case.name),
        tolerance_mm=config.evaluation.tolerance_mm,
        own_metrics=[metric.name for metric in own_metrics],
    )


def _score_pair(pair: Pair, config: Config, own_metrics: Sequence[OwnMetric]) -> CaseScores:
    masks = read_pair(pair, config)
    structures = structures_of(config)
    annotated = set(annotated_classes(config, pair.truth.name))
    scorable = [structure for structure in structures if annotated.issuperset(structure.classes)]
    tolerance_mm = config.evaluation.tolerance_mm
    scored = iter(score_case(masks.prediction, masks.truth, masks.grid, scorable, tolerance_mm, own_metrics))

    rows = []
    for structure in structures:
        if structure in scorable:
            rows.append(next(scored))
        else:
            no_values = dict.fromkeys(metric.name for metric in own_metrics)
            rows.append(StructureScores(id=structure.id, name=structure.name, own=no_values))
    return CaseScores(
        name=pair.prediction.name,
        patient=pair.truth.patient,
        classes=[row for row in rows if row.id is not None],
        regions=[row for row in rows if row.id is None],
    )
