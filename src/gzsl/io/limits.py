"""Input limits that are needed before any decoder is imported."""

MAX_PIXELS = 250_000_000  # per image; admits the output of a 200-megapixel phone camera
