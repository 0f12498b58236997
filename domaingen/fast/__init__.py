"""Faster ways to do what plain PyTorch and scikit-learn do. None of them is needed to understand a run."""
