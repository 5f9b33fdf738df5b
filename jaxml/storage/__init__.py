"""`save_fit` and `load_fit`, and the file format that `docs/storage.md` specifies.

A *record* is a dict of that format: JSON values and NumPy arrays. Each module has a pair of
functions, `encode_*` from objects to a record and `decode_*` back. `archive.py` writes the file.
"""
