"""What every trainer for any Gymnasium environment shares: its flags, preprocessing, first layers and model."""
