"""One file a format, for reading and writing. readers.py and writers.py have the tables."""
