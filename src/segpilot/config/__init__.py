"""The YAML file: its schema, how it is loaded, and the resolver of derived values."""

from segpilot.config.loading import load_config
from segpilot.config.schema import Config

__all__ = ["Config", "load_config"]
