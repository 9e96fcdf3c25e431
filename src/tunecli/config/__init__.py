"""Defines the config's schema, and loads a config with errors that name the line."""

from tunecli.config.loading import ConfigSource, load_config, validate_section
from tunecli.config.schema import Config, Section

__all__ = ["Config", "ConfigSource", "Section", "load_config", "validate_section"]
