"""The loss curves of a real fine-tune, with exact gathers and with rounded ones."""
