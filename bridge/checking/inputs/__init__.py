"""The inputs that models are compared on: generated, or the user's own."""
