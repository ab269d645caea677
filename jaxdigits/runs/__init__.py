"""The `Run`, its conversion to and from a checkpoint and a manifest, and the conditions for resuming one."""
