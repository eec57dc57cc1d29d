"""Work on whole stored logs: verifying, erasing, copying, and counting spend across sessions."""
