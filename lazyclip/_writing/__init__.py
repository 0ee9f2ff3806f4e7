"""Writes LeRobot v3.0 datasets, from episodes of any origin."""
