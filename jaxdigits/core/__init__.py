"""The functional core: a recipe and a data specification as pure functions, and their compilation for a mesh."""
