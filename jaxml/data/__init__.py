"""Conversion and validation of users' data: columns, labels and alignment."""
