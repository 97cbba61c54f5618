"""What users do with a checkpoint of any system: load, evaluate, inspect, export."""
