"""The `Recipe`, its overrides and validation, and the named recipes."""
