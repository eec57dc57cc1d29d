"""Events as stored bytes: `lines` writes them, and `scanner` checks and reads them. docs/log-format.md is the spec."""
