"""One module for each built-in family, and the code that they share."""
