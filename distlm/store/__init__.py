"""This package reads and writes paths and URIs with retries, and knows what each kind of folder holds."""
