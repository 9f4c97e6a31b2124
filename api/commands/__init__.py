"""The commands of `torusplan`, one a module."""
