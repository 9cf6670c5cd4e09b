"""This package loads trained models of any family, and scores text with them."""
