"""The only code that knows an older stored format."""
