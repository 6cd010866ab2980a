from segpilot.preflight.rules.recipe import slice_axes  # noqa: F401
