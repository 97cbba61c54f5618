"""From played slots to gradients: agents, their memories, the schedules and the objectives."""
