"""Recognises attention by what it computes, and fuses it."""
