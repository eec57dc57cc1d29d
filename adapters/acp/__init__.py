"""The Agent Client Protocol, through which an editor or a training harness runs sessions."""
