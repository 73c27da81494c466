"""Audits a live server from outside."""
