"""This package scores files of records, and keeps, ranks or sorts them by their scores."""
