"""The recipe on unseen domains of any data sets, beside a fine-tuned ERM. See docs/results.md."""
