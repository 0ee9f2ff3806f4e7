"""Packets to frames and back."""
