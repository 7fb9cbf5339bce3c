"""Inpainting quality and time, against six published methods."""
