"""Render figures as image bytes. These modules import matplotlib, so import them lazily."""
