"""Figures and numbers that show what a saved model does: its features, masks, mapped images and mistakes."""
