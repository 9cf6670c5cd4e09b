"""Paths and URIs, with retries, manifests and tensors on disk."""
