"""Runs all ranks' schedules against each other, without data."""
