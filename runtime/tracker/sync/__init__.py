"""Reads a tracker into the mirror. It imports `board` and `mirror`, and changes tables only through their owners."""
