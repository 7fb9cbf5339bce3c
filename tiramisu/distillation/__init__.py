"""Distilling a circuit from a diffusion model."""
