"""Adapters to other libraries. They translate conventions, and hold no solver mathematics."""
