"""Empty: `amp_fx.migrations` defines the ops that only stored files call."""
