"""The stages of train_eagle3.py."""
