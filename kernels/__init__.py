"""Fused torch operations, each beside its plain reference."""
