"""Parsing of CSV, spreadsheet, JSON and Parquet tables."""
