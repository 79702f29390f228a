"""The checks of the page at /, which check_page.py runs."""
