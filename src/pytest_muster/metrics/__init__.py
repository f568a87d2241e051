"""The numbers that tests record: checking them, storing them and showing their trends."""
