"""Puts results into words, JSON, JUnit XML and pages. It decides nothing."""
