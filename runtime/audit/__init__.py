"""Work on whole stored logs: verifying, sealing, erasing and copying them, and finding the events that they share."""
