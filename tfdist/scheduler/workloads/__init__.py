"""The jobs that the general cluster runs. `workload` leads from the flags to users' files or to generated jobs."""
