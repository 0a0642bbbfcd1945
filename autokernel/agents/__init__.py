"""Coders write candidates; judges advise on them."""
