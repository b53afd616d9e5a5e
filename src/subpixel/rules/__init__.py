"""Derivatives and batching, written once for all frameworks and operators."""
