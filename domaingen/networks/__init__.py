"""What the networks of models.py stand on."""
