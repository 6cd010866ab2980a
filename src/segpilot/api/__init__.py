"""One function for each command, which the command line and a notebook both call."""
