"""Loads a model file, captures its graphs and cuts them into regions."""
