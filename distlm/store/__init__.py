"""This package reads and writes paths and URIs, with retries, manifests and stored tensors."""
