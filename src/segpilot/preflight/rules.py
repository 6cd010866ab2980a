"""The list of rules. To add a check, write a function from a Survey to findings and name it here."""

from collections.abc import Callable

from segpilot.preflight import rules_files, rules_images, rules_labels, rules_outliers, rules_recipe
from segpilot.preflight.findings import Findings
from segpilot.preflight.survey import Survey

Rule = Callable[[Survey], Findings]

IMAGE_RULES: list[Rule] = [  # these need no label, and check the inputs of `predict` too
    rules_files.file_faults,
    rules_images.channel_count,
    rules_images.constant_images,
    rules_images.hounsfield_units,
]
DATA_RULES: list[Rule] = [
    *IMAGE_RULES,
    rules_images.channel_order,
    rules_labels.scans_as_labels,
    rules_labels.out_of_range,
    rules_labels.absent_classes,
    rules_labels.class_names,
    rules_labels.unvalidated_classes,
    rules_labels.empty_labels,
    rules_labels.dominant_class,
    rules_files.repeated_scans,
    rules_files.undeclared_patients,
    rules_files.unpaired,
    rules_outliers.sizes,
    rules_outliers.classes,
]
RECIPE_RULES: list[Rule] = [
    rules_images.window,
    rules_recipe.erased_classes,
    rules_recipe.padding,
    rules_recipe.slice_axes,
    rules_recipe.sided_flips,
    rules_recipe.heads_as_classes,
    rules_recipe.resources,
]
