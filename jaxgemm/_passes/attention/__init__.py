"""Finds attention by its structure, and puts one operation in the place of its steps."""
