"""Backbone training at low and then high resolution (DeiT)."""
