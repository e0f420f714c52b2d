"""The kinds of file, other than JSON lines, that a job reads and writes. Each is read into rows of JSON values."""
