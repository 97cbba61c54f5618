"""The monitored training loop: sessions, hooks, summaries, saving and the run directory."""
