"""One file a format, for reading and writing. readers.py has the table."""
