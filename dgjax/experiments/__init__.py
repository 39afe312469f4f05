"""Scored runs, sweeps over them, and reports."""
