"""Runs made from other runs: reproduced, rescored or imported."""
